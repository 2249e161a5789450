"""OpenAI's batch files: each line goes to the server's own routes, with no socket in between."""
