"""Internal. From options to a runner that is ready, and the memory that it needs."""
