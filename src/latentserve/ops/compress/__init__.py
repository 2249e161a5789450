"""Internal. DeepSeek V4's compressed entries and its sliding window."""
