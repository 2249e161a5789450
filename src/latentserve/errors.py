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

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message, param)
        self.overflow = tokens, limit  # of a huge prompt, only the tokens counted so far


class ConfigError(LatentserveError, ValueError):
    """An option, a config or a checkpoint keeps the engine from starting."""


class ModelError(LatentserveError, RuntimeError):
    """The model gave no usable answer to a sound request. The engine goes on serving the others."""


class EngineError(LatentserveError, RuntimeError):
    """The engine has died, hung or been closed."""
