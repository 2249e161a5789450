"""Internal. Activation quantisation, and reading quantised weights."""
