"""Internal. Reading, writing and moving rows of the KV cache."""
