"""Internal. One step on a device: batch tensors, CUDA graphs and sampling."""
