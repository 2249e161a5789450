"""Internal. Process groups and collectives."""
