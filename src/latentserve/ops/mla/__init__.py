"""Internal. Multi-head latent attention (MLA)."""
