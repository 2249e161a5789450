"""Internal. Commands and flags."""
