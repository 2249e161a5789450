"""Internal. Operations: each is a plain PyTorch reference, beside the Triton kernels that it names and their tiles."""
