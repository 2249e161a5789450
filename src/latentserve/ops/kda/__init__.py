"""Internal. Kimi Delta Attention (KDA)."""
