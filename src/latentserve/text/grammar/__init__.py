"""Internal. Writing and enforcing grammars, through llguidance."""
