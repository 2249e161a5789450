"""Internal. Attention and feed-forward blocks, built from weights and operations."""
