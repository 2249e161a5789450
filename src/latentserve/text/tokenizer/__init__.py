"""Internal. Text to tokens and back."""
