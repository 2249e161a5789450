"""A step's result, on its way from the device to the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor

from latentserve.protocol.request import TokenLogprobs
from latentserve.protocol.step import StepResult
from latentserve.runner.inputs import Run


def to_host(tensor: Tensor) -> Tensor:
    """Starts a copy that may be read once the step's work is done."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


class PendingLogprobs:
    def __init__(self, logits: Tensor, token_ids: Tensor, top: int) -> None:
        logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(1, token_ids.long()[:, None])
        ranks = (logprobs > chosen).sum(1, dtype=torch.int32) + 1
        best = logprobs.topk(min(top, logits.shape[1]))
        self._columns = [to_host(column) for column in (chosen[:, 0], ranks, best.indices, best.values)]

    def read(self) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in zip(*(column.tolist() for column in self._columns), strict=True)]


@dataclass
class PendingResult:
    """Its tensors are on the host, and the device may still be filling them."""

    slots: list[int] = field(default_factory=list)  # of each row of logits
    sampled: Tensor | None = None  # [2, rows], as `sample_tokens` returns it
    top_counts: dict[int, int] = field(default_factory=dict)  # how many top logprobs, by row, for those in `logprobs`
    logprobs: PendingLogprobs | None = None
    prompt_logprobs: dict[int, list[PendingLogprobs]] = field(default_factory=dict)
    runs: Sequence[Run] = ()  # only with speculation
    last_rows: Tensor | None = None  # [runs], as `accept` returns them
    proposals: dict[int, int] = field(default_factory=dict)  # how many drafts the drafter has made, by slot
    frontier_tokens: Tensor | None = None
    done: torch.cuda.Event | None = None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        result = StepResult()
        token_ids, broken = ([], []) if self.sampled is None else self.sampled.tolist()
        if self.last_rows is None:
            result.token_ids = {slot: [token] for slot, token in zip(self.slots, token_ids, strict=True)}
            result.non_finite = set(compress(self.slots, broken))
        else:
            for (slot, first, _, row), last_row in zip(self.runs, self.last_rows.tolist(), strict=True):
                kept = slice(first, first + last_row - row + 1)  # what follows a rejected draft is moot
                result.token_ids[slot] = token_ids[kept]
                if any(broken[kept]):
                    result.non_finite.add(slot)
        if self.frontier_tokens is not None:
            table = self.frontier_tokens.numpy()
            result.drafts = {slot: table[slot, 1 : 1 + count].tolist() for slot, count in self.proposals.items()}
        if self.logprobs is not None:
            for (row, top), logprobs in zip(self.top_counts.items(), self.logprobs.read(), strict=True):
                del logprobs.top_ids[top:], logprobs.top_logprobs[top:]
                result.logprobs.setdefault(self.slots[row], []).append(logprobs)
        for slot, chunks in self.prompt_logprobs.items():
            result.prompt_logprobs[slot] = [logprobs for chunk in chunks for logprobs in chunk.read()]
            if any(math.isnan(each.logprob) for each in result.prompt_logprobs[slot]):  # +inf ends as NaN too
                result.non_finite.add(slot)
        return result
