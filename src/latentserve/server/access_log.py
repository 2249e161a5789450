"""uvicorn's log lines, with a time, and without those of probes."""

import logging
from typing import Any

from latentserve.engine.interpreter import LOG_FORMAT, LOG_TIME_FORMAT
from latentserve.server.settings import ServerSettings


def log_config(settings: ServerSettings) -> dict[str, Any]:
    """For `logging.config.dictConfig`. As in uvicorn's own, access lines go to stdout and the rest to stderr."""
    quiet = {path.strip() for path in settings.disable_access_log_for_endpoints.split(",")}

    def is_news(record: logging.LogRecord) -> bool:
        arguments: Any = record.args
        _, _, target, _, status = arguments
        path = target.partition("?")[0]
        return status >= 400 or quiet.isdisjoint((path, path.removeprefix(settings.root_path)))

    handler = {"class": "logging.StreamHandler", "formatter": "timed"}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"timed": {"format": LOG_FORMAT, "datefmt": LOG_TIME_FORMAT}},
        "handlers": {"events": handler, "access": handler | {"stream": "ext://sys.stdout", "filters": [is_news]}},
        "loggers": {
            "uvicorn": {"handlers": ["events"], "propagate": False},
            "uvicorn.access": {"handlers": ["access"], "propagate": False},
        },
    }
