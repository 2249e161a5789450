"""Expert parallelism: each rank owns whole experts, and tokens travel to them."""

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.parallel.group import Group

# What arrives can be many times a step's tokens. It is computed in chunks of about this many, to bound the scratch.
CHUNK_ROWS = 8192


class ExpertRanks:
    """The ranks of one stage, among which the routed experts are divided in order.

    The shards of a replica all hold its tokens. So each shard deals only with the same shard of the other replicas,
    its `peers`, and the decoder's all-reduce adds up the shards' partial sums.
    """

    def __init__(self, tensor: Group, peers: Group | None) -> None:
        self._tensor, self._peers = tensor, peers
        self._replica, self._replicas = (peers.rank, peers.size) if peers else (0, 1)
        # While set, every token goes to every peer, and all peers must have equally many. No size then depends on the
        # routing, which is what a CUDA graph needs, and the worst case for which start-up compiles and measures.
        self.fixed_sizes = True

    @property
    def exchanges_tokens(self) -> bool:
        return self._peers is not None

    def owned(self, count: int) -> range:
        shards = self._tensor.size
        return Group(self._replica * shards + self._tensor.rank, self._replicas * shards).share(count, "routed experts")

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        """This shard's partial sum of `run_experts`. `ids` are global, and `experts` are this rank's own."""
        if self._peers is None:
            return run_experts(x, self._local_ids(ids, self._replica, experts.number), weights, experts, residual)
        exchange = self._to_all if self.fixed_sizes else self._to_owners
        total = exchange(self._peers, _pack(x, ids, weights), x, ids, experts)
        return (total if residual is None else total.add_(residual)).to(x.dtype)

    def _to_all(self, peers: Group, packed: Tensor, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        arrived = peers.all_to_all(packed.repeat(peers.size, 1))
        returned = peers.all_to_all(self._compute(arrived, x, ids, experts))
        return returned.view(peers.size, *x.shape).sum(0, dtype=torch.float32)

    def _to_owners(self, peers: Group, packed: Tensor, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """Each token goes once to each peer that owns any of its experts. This waits for the device, for the counts."""
        everyone = torch.arange(peers.size, device=x.device)[:, None, None]
        wanted = (self._local_ids(ids, everyone, experts.number) >= 0).any(2)  # [peers, tokens]
        counts = wanted.sum(1)
        sent, received = torch.stack([counts, peers.all_to_all(counts)]).tolist()
        rows = wanted.nonzero()[:, 1]
        arrived = peers.all_to_all(packed[rows], sent, received)
        # Start-up compiles for as many rows as there are peers, and more. A padding row's ids have every bit set: -1.
        count = len(arrived)
        if padding := -count % peers.size if count else peers.size:
            arrived = functional.pad(arrived, (0, 0, 0, padding), value=255)
        returned = peers.all_to_all(self._compute(arrived, x, ids, experts)[:count], received, sent)
        total = torch.zeros_like(x, dtype=torch.float32)
        for tokens, terms in zip(rows.split(sent), returned.split(sent), strict=True):
            total[tokens] += terms  # peer by peer, so that the order of summation is fixed
        return total

    def _compute(self, arrived: Tensor, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """The weighted sum of this rank's experts, for packed tokens that are shaped like x and ids."""
        sizes = [x.shape[1] * x.itemsize, ids.shape[1] * 4, ids.shape[1] * 4]
        results = []
        for chunk in arrived.split(-(-CHUNK_ROWS // self._replicas) * self._replicas):
            values, choices, weights = chunk.split(sizes, 1)
            local = self._local_ids(_unpack(choices, torch.int32), self._replica, experts.number)
            results.append(run_experts(_unpack(values, x.dtype), local, _unpack(weights, torch.float32), experts))
        return results[0] if len(results) == 1 else torch.cat(results)

    def _local_ids(self, ids: Tensor, replica: Tensor | int, each: int) -> Tensor:
        """The ids as this shard of that replica counts its own experts, and -1 for the rest."""
        local = ids - (replica * self._tensor.size + self._tensor.rank) * each
        return torch.where((local >= 0) & (local < each), local, -1)


def _pack(*parts: Tensor) -> Tensor:
    """A row of bytes for each token, so that one message carries its values, its experts and their weights."""
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def _unpack(columns: Tensor, dtype: torch.dtype) -> Tensor:
    # Always a copy: kernels are compiled for aligned pointers, which a view of a single row would not give them.
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)
