"""Internal. Rotary position embedding (RoPE)."""
