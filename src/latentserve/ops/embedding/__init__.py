"""Internal. Token embeddings, and each token's place in the KV cache."""
