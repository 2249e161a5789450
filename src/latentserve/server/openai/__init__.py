"""OpenAI's chat and completions, with the fields and routes that vLLM adds to them."""
