"""The lines of `enable_log_requests`. Prompts are never logged."""

import logging
from dataclasses import fields

from latentserve.frontend.client import Observer
from latentserve.frontend.generation import Choice, Generation

logger = logging.getLogger("latentserve")


class RequestLog(Observer):
    """Text from outside goes through `repr`, so that it can neither forge a line nor drive a terminal."""

    def __init__(self, outputs: bool = False, max_length: int | None = None) -> None:
        self._outputs, self._max_length = outputs, max_length

    def started(self, generation: Generation) -> None:
        params = generation.request.params
        values = [(field.name, getattr(params, field.name), field.default) for field in fields(params)]
        given = "".join(f", {name}={value!r:.200}" for name, value, default in values if value != default)
        tokens = sum(len(choice.request.prompt) for choice in generation.choices[:: params.n])
        logger.info("Request %r: %d prompt tokens%s", generation.id, tokens, given)

    def finished(self, generation: Generation, choice: Choice, reason: str, now: float) -> None:
        text = f": {''.join(choice.pieces)[: self._max_length]!r}" if self._outputs else ""
        logger.info(
            "Request %r ended (%s) after %.3f s, with %d cached and %d output tokens%s",
            *(generation.id, reason, now - generation.arrived, choice.num_cached_tokens, len(choice.token_ids), text),
        )
