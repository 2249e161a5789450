"""Engram, as in DeepSeek V4.1: hashes of the latest tokens name rows of tables, which are gated into the streams.

The tables are in host memory, while a step's newest token may be known only to the device. So a step begins by sending
its n-grams to the host, which fetches the rows for a layer while the device runs the layers before it.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentserve.cache.storage import Ring
from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import constant
from latentserve.layers.builder import Block, Builder
from latentserve.ops.batch import Batch
from latentserve.ops.compress.window import keep_last_rows, ring_history
from latentserve.ops.engram.reference import NO_TOKEN, Gate, add_gated, decode_rows, recent_tokens
from latentserve.ops.gemm.reference import linear
from latentserve.ops.mhc.reference import STREAMS


@dataclass(frozen=True)
class EngramConfig:
    hidden: int
    head_dim: int  # of a table's row
    multipliers: tuple[int, ...]  # for the newest token, and for each before it in the longest n-gram
    sizes: tuple[int, ...]  # of the tables, which are stored end to end: equally many for each n from 2 up
    norm_eps: float


class RecentTokens:
    """Takes each token's id, and those before it, to the host. A ring has them for chunks, prefix hits and drafts."""

    def __init__(self, builder: Builder, count: int) -> None:
        self._count, self._ring = count, builder.declare(Ring((1,), torch.int32, ring_history(count)))
        self._sent = torch.empty(0)
        self._arrival: torch.cuda.Event | None = None
        builder.preludes.append(self._begin)

    def wait(self) -> np.ndarray:
        """[tokens, count], newest first, of the step that was begun last."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._sent.numpy()

    def _begin(self, batch: Batch, cache: Cache) -> None:
        # Zeroed, so that the piece of a graph before this gap is not empty.
        batch.on_host(partial(self._send, cache), batch.token_ids.new_zeros(len(batch.token_ids), self._count))

    def _send(self, cache: Cache, batch: Batch, ids: Tensor) -> None:
        recent_tokens(cache[self._ring], batch, ids)
        self._sent = ids.to("cpu", non_blocking=ids.is_cuda, copy=True)
        if ids.is_cuda:
            self._arrival = torch.cuda.Event()
            self._arrival.record()
        keep_last_rows(cache[self._ring], batch.token_ids[:, None], batch)


class Engram(Block):
    """Ranks split the tables, and with them the columns of the projection, if their number allows."""

    piecewise = is_whole = True

    def __init__(self, builder: Builder, config: EngramConfig, classes: np.ndarray) -> None:
        """classes: [vocabulary + 1] int64, what is hashed for each token. The first serves for `NO_TOKEN`."""
        tables, count, hidden = len(config.sizes), len(config.multipliers), config.hidden
        self._recent = builder.shared((RecentTokens, count), lambda: RecentTokens(builder, count))
        builder = builder.unsplit() if tables % builder.group.size else builder
        self.group, held = builder.group, builder.group.share(tables, "n-gram tables")
        self._classes, self._multipliers = classes, np.array(config.multipliers)
        self._oldest = np.array(held) // (tables // (count - 1)) + 1  # how far back each table's n-gram reaches
        self._sizes = np.array(config.sizes)[held]
        self._starts = self._sizes.cumsum() - self._sizes

        rows = range(sum(config.sizes[: held.start]), sum(config.sizes[: held.stop]))
        self.table = builder.loader.table(f"{builder.prefix}embed", (sum(config.sizes), config.head_dim), rows)
        self.keys_and_value = builder.output("wkv", (STREAMS + 1) * hidden, tables * config.head_dim)
        query, key = (builder.tensor(name, (STREAMS, hidden), constant(1)) for name in ("q_weight", "k_weight"))
        self.gate = Gate(query, key, config.norm_eps)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        planes = [x.new_zeros(len(x), len(self._sizes) * each, dtype=torch.uint8) for each in self.table.row_bytes]
        batch.on_host(self._fetch, *planes)
        values, *scales = planes
        rows = decode_rows(values, scales[0], x.dtype) if scales else values.view(self.table.dtype).to(x.dtype)
        return add_gated(x, self.group.all_reduce(linear(rows, self.keys_and_value)), self.gate)

    def _fetch(self, batch: Batch, *planes: Tensor) -> None:
        classes = self._classes.take(self._recent.wait() - NO_TOKEN, mode="clip")  # the warm-up reads unwritten rings
        hashes = np.bitwise_xor.accumulate(classes * self._multipliers, 1)
        self.table.fetch(hashes[:, self._oldest] % self._sizes + self._starts, planes)
