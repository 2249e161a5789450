"""Internal. Triton kernels. Each module mirrors the module of the same name in `ops`."""
