"""Internal. Grouped-query attention (GQA)."""
