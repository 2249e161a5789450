"""Internal. Tool declarations, and each family's format for calls."""
