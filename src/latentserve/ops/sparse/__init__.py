"""Internal. Sparse attention: the indexer, its top-k, and attention over the selected rows."""
