"""Internal. RMSNorm."""
