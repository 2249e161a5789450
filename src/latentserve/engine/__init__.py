"""Internal. The step loop, its outputs, and the processes that run it."""
