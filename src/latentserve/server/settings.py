"""The server's options."""

from dataclasses import dataclass, field
from typing import Any

from latentserve.engine.process import ENGINE_TIMEOUT


@dataclass(frozen=True)
class ServerSettings:
    """Each is a flag of `latentserve serve`, which describes it."""

    host: str = "127.0.0.1"
    port: int = 8000
    uds: str | None = None
    root_path: str = ""
    served_model_name: list[str] = field(default_factory=list)
    api_key: list[str] = field(default_factory=list)
    allowed_origins: list[str] = field(default_factory=lambda: ["*"])
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    allow_credentials: bool = False
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    max_num_queued_reqs: int = 4096
    max_reply_logprobs: int = 1 << 20
    shutdown_timeout: float = 30.0
    engine_timeout: float = ENGINE_TIMEOUT
    enable_log_requests: bool = False
    enable_log_outputs: bool = False
    max_log_len: int | None = None
    disable_log_stats: bool = False
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: str = "/health,/ping,/metrics,/load"
    uvicorn_log_level: str = "info"

    @property
    def cors(self) -> dict[str, Any]:
        """The arguments of Starlette's `CORSMiddleware`."""
        return {
            "allow_origins": self.allowed_origins,
            "allow_methods": self.allowed_methods,
            "allow_headers": self.allowed_headers,
            "allow_credentials": self.allow_credentials,
        }
