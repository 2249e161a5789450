"""Internal. Who holds which page, slot or snapshot of the KV cache. Integers only."""
