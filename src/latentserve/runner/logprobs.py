"""Log-probabilities, on their way from the device to the host."""

import torch
from torch import Tensor

from latentserve.protocol.request import TokenLogprobs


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
