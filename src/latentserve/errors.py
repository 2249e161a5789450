"""Errors whose message is written for the user: it names the cause and the remedy."""


class LatentserveError(Exception):
    """Shown without a traceback at the command line."""


class RequestError(LatentserveError, ValueError):
    """One request is at fault. The engine goes on serving the others."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextError(RequestError):
    """The prompt does not fit the context. Agents shorten it if they are told so in their API's own way."""

    def __init__(
        self, limit: int, tokens: int, what: str, output: int = 0, param: str | None = None, or_more: bool = False
    ) -> None:
        """`what` is "messages" or "prompt". The words are OpenAI's, which clients match on."""
        count = f"{tokens} tokens or more" if or_more else f"{tokens} tokens"
        excess = f"your {what} resulted in {count}. Please reduce the length of the {what}"
        if output:
            shares = f"{tokens + output} tokens ({tokens} in the {what}, {output} in the completion)"
            excess = f"you requested {shares}. Please reduce the length of the {what} or completion"
        super().__init__(f"This model's maximum context length is {limit} tokens. However, {excess}.", param or what)
        self.overflow = tokens, limit - max(output, 1)  # of a huge prompt, only the tokens counted so far


class ConfigError(LatentserveError, ValueError):
    """An option, a config or a checkpoint keeps the engine from starting."""


class ModelError(LatentserveError, RuntimeError):
    """The model gave no usable answer to a sound request. The engine goes on serving the others."""


class EngineError(LatentserveError, RuntimeError):
    """The engine has died, hung or been closed."""
