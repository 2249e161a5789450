"""Internal. Choosing, compiling and launching kernels."""
