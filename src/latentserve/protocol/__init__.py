"""Internal. What the parts of the engine say to each other. Plain data, which can cross processes."""
