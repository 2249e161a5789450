"""Internal. One model on several devices: a process for each rank, and a driver that schedules and watches them."""
