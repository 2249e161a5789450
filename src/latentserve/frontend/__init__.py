"""Internal. Prompts in and outputs out: `LLM`, and the server's client of the engine."""
