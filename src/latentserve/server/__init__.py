"""Internal. The OpenAI-compatible HTTP server."""
