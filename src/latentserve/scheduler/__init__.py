"""Internal. Sequences, and which of their tokens run next. Integers only."""
