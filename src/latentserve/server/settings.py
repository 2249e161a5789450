"""The server's options and limits."""

from dataclasses import dataclass, field

from latentserve.engine.workers.engine_process import ENGINE_TIMEOUT

MAX_BODY_BYTES = 32 << 20
MAX_JSON_DEPTH = 128
MAX_JSON_BRACKETS = 1_000_000
MAX_N = 128
MAX_CHOICES = 2048  # prompts times n, in one request
MAX_TOKENS_IN_PROMPTS = 1 << 24  # over all choices of one request
MAX_TOKENIZED = 1 << 18  # by /tokenize, or twice the context if that is more


@dataclass(frozen=True)
class ServerSettings:
    """Each is a flag of `latentserve serve`, which describes it."""

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: list[str] = field(default_factory=list)
    api_key: list[str] = field(default_factory=list)
    allowed_origins: list[str] = field(default_factory=lambda: ["*"])
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    max_num_queued_reqs: int = 4096
    shutdown_timeout: float = 30.0
    engine_timeout: float = ENGINE_TIMEOUT
    disable_log_stats: bool = False
    disable_uvicorn_access_log: bool = False
    uvicorn_log_level: str = "info"
