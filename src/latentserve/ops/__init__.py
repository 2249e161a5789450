"""Internal. Operations: each is a plain PyTorch reference, with its GPU version under `kernels`."""
