"""Internal. The KV cache: what layers declare that they store, and the tensors behind it."""
