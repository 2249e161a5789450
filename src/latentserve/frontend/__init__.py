"""Internal. Requests in, and events or outputs out: `LLM`, and the async client of the engine."""
