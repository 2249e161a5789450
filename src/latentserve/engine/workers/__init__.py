"""Internal. The processes that run the engine: starting them, talking to them and watching them."""
