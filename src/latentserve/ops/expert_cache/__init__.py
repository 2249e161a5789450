"""Internal. The card's cache of routed experts: what a step misses, and the copies from host memory."""
