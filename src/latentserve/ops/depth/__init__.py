"""Internal. Attention over depth, which replaces the residual sum in Kimi K3."""
