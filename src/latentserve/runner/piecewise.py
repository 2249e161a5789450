"""Piecewise CUDA graphs, for steps with a short prefill.

Launching such a step's kernels one by one takes longer than running them. It cannot be one graph, because attention
needs the spans' lengths on the host. So all else is replayed, padded, and attention is launched in the gaps.
"""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.models.decoder import Decoder
from latentserve.ops.batch import Batch, SpanWork
from latentserve.runner.graphs import recording

# They cover the steps that a long prompt shares with running sequences, whose tokens would wait for the launches.
SIZES = (32, 64, 128, 256, 384, *range(512, 3073, 256), 3584, 4096)


class PiecewiseGraph(NamedTuple):
    padded: Batch  # see `copy_inputs`
    pieces: list[torch.cuda.CUDAGraph]
    gaps: list[tuple[SpanWork, list[Tensor]]]  # one between any two pieces
    hidden: Tensor  # valid until any piecewise graph is replayed again

    def replay(self, batch: Batch) -> Tensor:
        tokens = len(batch.token_ids)
        copy_inputs(batch, self.padded)
        self.pieces[0].replay()
        for (work, rows), piece in zip(self.gaps, self.pieces[1:], strict=True):
            work(batch, *(each[:tokens] for each in rows))
            piece.replay()
        return self.hidden[:tokens]


def copy_inputs(batch: Batch, padded: Batch) -> None:
    """All that the pieces know of a step."""
    tokens, decodes = len(batch.token_ids), batch.num_decode_tokens
    padded.token_ids[:tokens] = batch.token_ids
    padded.positions[:tokens] = batch.positions
    padded.token_slots.fill_(-1)[:tokens] = batch.token_slots
    padded.decode_slots().fill_(-1)[:decodes] = batch.token_slots[:decodes]


def padded_size(tokens: int) -> int:
    return next((size for size in SIZES if size >= tokens), tokens)


def capture_piecewise(
    decoder: Decoder, excerpt: Decoder, cache: Cache, paddings: list[Batch]
) -> dict[int, PiecewiseGraph]:
    """A graph for each batch of padding, by its size."""
    if not all(block.piecewise for block in decoder.blocks):
        return {}
    graphs = {}
    with recording() as begin:
        for padded in reversed(paddings):
            padded.given_decode_slots = padded.token_slots.clone()
            excerpt.forward(replace(padded, leave_gap=lambda work, rows: None), cache)
            graphs[len(padded.token_ids)] = _capture(decoder, cache, padded, begin)
    return graphs


def _capture(
    decoder: Decoder, cache: Cache, padded: Batch, begin: Callable[[], torch.cuda.CUDAGraph]
) -> PiecewiseGraph:
    pieces, gaps = [begin()], []

    def leave_gap(work: SpanWork, rows: tuple[Tensor, ...]) -> None:
        pieces[-1].capture_end()
        gaps.append((work, [_borrowed(each) for each in rows]))
        pieces.append(begin())

    hidden = decoder.forward(replace(padded, leave_gap=leave_gap), cache)
    pieces[-1].capture_end()
    return PiecewiseGraph(padded, pieces, gaps, _borrowed(hidden))


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory without a claim on it, so that later layers and graphs reuse it. The pool outlives them."""
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
