"""Internal. From logits to tokens, and the acceptance of drafts."""
