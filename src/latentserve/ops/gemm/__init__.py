"""Internal. GEMMs with weights, and what is fused around them."""
