"""Expert parallelism: each rank owns whole experts, and tokens travel to them."""

from functools import partial

import torch
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.parallel.group import Group

# What arrives can be many times a step's tokens. It is computed in chunks of at most this many, to bound the scratch.
CHUNK_ROWS = 8192


class ExpertRanks:
    """The ranks of one stage, among which the routed experts are divided in order.

    The shards of a replica all hold its tokens. So each shard deals only with the same shard of the other replicas,
    its `peers`, and the decoder's all-reduce adds up the shards' partial sums.

    Every token goes to every peer. No size then depends on the routing, so nothing waits for the device.
    """

    def __init__(self, tensor: Group, peers: Group | None) -> None:
        replica, self._replicas = (peers.rank, peers.size) if peers else (0, 1)
        self._owners = Group(replica * tensor.size + tensor.rank, self._replicas * tensor.size)
        self._peers = peers

    def owned(self, count: int) -> range:
        return self._owners.share(count, "routed experts")

    def run(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, residual: Tensor | None, batch: Batch
    ) -> Tensor:
        """This shard's partial sum of `run_experts`. `ids` are global, and `experts` are this rank's own."""
        if self._peers is None:
            return run_experts(x, self._local_ids(ids, experts), weights, experts, residual)
        total = torch.empty_like(x, dtype=torch.float32)
        # In a gap of the piecewise graphs, so that each replica can choose its own graph, and no padding travels.
        batch.by_span(partial(self._exchange, self._peers, experts, x.dtype), _pack(x, ids, weights), total)
        return (total if residual is None else total.add_(residual)).to(x.dtype)

    def _exchange(
        self, peers: Group, experts: Experts, dtype: torch.dtype, batch: Batch, packed: Tensor, total: Tensor
    ) -> None:
        if counts := list(batch.peer_tokens):
            own = [len(packed)] * peers.size
            sums = self._compute(peers.all_to_all(packed.repeat(peers.size, 1), own, counts), experts, dtype)
            returned = peers.all_to_all(sums, counts, own)
        else:
            returned = peers.all_to_all(self._compute(peers.gather_rows(packed), experts, dtype))
        torch.sum(returned.view(peers.size, *total.shape), 0, dtype=torch.float32, out=total)

    def _compute(self, arrived: Tensor, experts: Experts, dtype: torch.dtype) -> Tensor:
        """The weighted sum of this rank's experts, for each packed token."""
        rows, value_bytes, results = len(arrived), experts.gate_up.columns * dtype.itemsize, []
        # Start-up compiles for as many rows as there are peers, and more. So the last chunk must not have fewer.
        starts = [min(start, rows - self._replicas) for start in range(CHUNK_ROWS, rows, CHUNK_ROWS)]
        for chunk in arrived.tensor_split(starts):
            ids, weights = chunk[:, value_bytes:].chunk(2, 1)
            x, local = _unpack(chunk[:, :value_bytes], dtype), self._local_ids(_unpack(ids, torch.int32), experts)
            results.append(run_experts(x, local, _unpack(weights, torch.float32), experts))
        return results[0] if len(results) == 1 else torch.cat(results)

    def _local_ids(self, ids: Tensor, experts: Experts) -> Tensor:
        """The ids as this rank counts its own experts, and -1 for the rest."""
        local = ids - self._owners.rank * experts.number
        return torch.where((local >= 0) & (local < experts.number), local, -1)


def _pack(*parts: Tensor) -> Tensor:
    """A row of bytes for each token, so that one message carries its values, its experts and their weights."""
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def _unpack(columns: Tensor, dtype: torch.dtype) -> Tensor:
    # Always a copy: kernels are compiled for aligned pointers, which a view of a single row would not give them.
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)
