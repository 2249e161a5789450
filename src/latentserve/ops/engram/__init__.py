"""Internal. Engram: vectors that are looked up by n-grams of tokens."""
