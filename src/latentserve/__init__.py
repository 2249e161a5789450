"""An inference engine for latent-attention mixture-of-experts models."""
