"""A request's choices on their way to the engine process. What they share is sent, and then held, once."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from latentserve.protocol.request import CoreRequest


class _Common(NamedTuple):
    cache_salt: str | None
    grammar: str | None
    logit_bias: dict[int, float]
    stop_ids: tuple[int, ...]


_NOTHING = _Common(None, None, {}, ())


@dataclass(frozen=True)
class Submission:
    prompts: list[list[int]]
    commons: list[_Common]
    choices: list[tuple[CoreRequest, int, int]]  # without those parts, and with their places in the lists above

    @classmethod
    def of(cls, requests: list[CoreRequest]) -> "Submission":
        """Choices that share a part are neighbours, and hold the same object, so comparing them takes no time."""
        packed = cls([], [], [])
        for request in requests:
            sampling = request.sampling
            common = _Common(request.cache_salt, request.grammar, sampling.logit_bias, sampling.stop_ids)
            if packed.prompts[-1:] != [request.prompt]:
                packed.prompts.append(request.prompt)
            if packed.commons[-1:] != [common]:
                packed.commons.append(common)
            packed.choices.append((_with(request, [], _NOTHING), len(packed.prompts) - 1, len(packed.commons) - 1))
        return packed

    def requests(self) -> list[CoreRequest]:
        return [_with(request, self.prompts[prompt], self.commons[common]) for request, prompt, common in self.choices]


def _with(request: CoreRequest, prompt: list[int], common: _Common) -> CoreRequest:
    sampling = replace(request.sampling, logit_bias=common.logit_bias, stop_ids=common.stop_ids)
    return replace(request, prompt=prompt, sampling=sampling, cache_salt=common.cache_salt, grammar=common.grammar)
