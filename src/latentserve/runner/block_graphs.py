"""CUDA graphs for the mixtures, in steps with short prompts.

Such a step has no graph of its own, because attention needs the prompts' sizes on the host, and launching its kernels
one by one takes longer than running them. A mixture needs only its input, and has half of a layer's launches.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.mixture import Mixture
from latentserve.models.decoder import Decoder
from latentserve.ops.batch import Batch
from latentserve.ops.dispatch import use_kernels
from latentserve.runner.inputs import Outline, Shape, StepInputs, unpack
from latentserve.runner.recording import recording

_SIZES = (32, 64, 128, 256, 512, 1024)  # with more tokens, the device is the slower one


@dataclass
class _ReplayedMixture:
    mixture: Mixture
    rows: Tensor  # the input of every graph, and then its output
    token_slots: Tensor  # which rows are padding
    graphs: dict[int, torch.cuda.CUDAGraph] = field(default_factory=dict)  # by size

    def __call__(self, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        tokens = x.shape[0]
        graph = self.graphs.get(1 << (tokens - 1).bit_length()) if batch.long_spans else None
        if graph is None:
            return self.mixture(x, batch, cache)
        batch.once(_ReplayedMixture, lambda: self.token_slots.fill_(-1)[:tokens].zero_())
        rows = self.rows[:tokens].copy_(x)
        graph.replay()
        return rows

    def run_in_place(self, batch: Batch) -> Tensor:
        rows = self.rows[: len(batch.token_slots)]
        return rows.copy_(self.mixture.mix(rows, batch, residual=rows))


@torch.inference_mode()
def capture_mixtures(decoder: Decoder, token_budget: int) -> None:
    """Replaces the decoder's mixtures with blocks that replay them. Not for a model that is split over ranks."""
    mixtures = {index: block for index, block in enumerate(decoder.blocks) if type(block) is Mixture}
    sizes = [size for size in _SIZES if size <= token_budget]
    if not (mixtures and sizes):
        return
    like = next(iter(mixtures.values())).norm.weight
    rows, shape = like.new_zeros(sizes[-1], len(like)), Shape(sizes[-1], 1)
    table = like.new_zeros(1, 1, dtype=torch.int32)
    packed = torch.from_numpy(StepInputs([]).pack(shape)).to(like.device)
    padding = unpack(packed, shape, Outline(1), table[0], table, 1)
    replayed = {index: _ReplayedMixture(mixture, rows, padding.token_slots) for index, mixture in mixtures.items()}
    with use_kernels(), recording() as record:
        for size in reversed(sizes):
            batch = replace(padding, token_slots=padding.token_slots[:size])
            for block in replayed.values():
                block.graphs[size] = record(partial(block.run_in_place, batch))[1]
    decoder.blocks = [replayed.get(index, block) for index, block in enumerate(decoder.blocks)]
