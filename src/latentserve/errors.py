"""Errors whose message is written for the user: it names the cause and the remedy."""


class LatentserveError(Exception):
    """Shown without a traceback at the command line."""


class RequestError(LatentserveError, ValueError):
    """One request is at fault. The engine goes on serving the others."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(LatentserveError, ValueError):
    """An option, a config or a checkpoint keeps the engine from starting."""


class EngineError(LatentserveError, RuntimeError):
    """The engine has died, hung or been closed."""
