"""Internal. A small all-reduce between GPUs that can write to each other's memory. NCCL is its reference."""
