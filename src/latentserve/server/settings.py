"""The server's options."""

from dataclasses import dataclass, field

from latentserve.engine.process import ENGINE_TIMEOUT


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
