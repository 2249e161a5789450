"""Kimi Delta Attention: a recurrent state in the sequence's slot, and no pages."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from latentserve.cache.storage import Ring, State
from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import Init, normal
from latentserve.errors import ConfigError
from latentserve.layers.builder import Block, Builder
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.reference import grouped_linear, linear
from latentserve.ops.kda.reference import (
    TAPS,
    KDACache,
    KDAInputs,
    KDAWeights,
    kda_chunk,
    kda_chunk_with_cuts,
    kda_recurrent,
)
from latentserve.ops.norm.reference import Norm

# Below this, the ptxas of Triton 3.6 gives the chunked kernel's products wrong shared-memory descriptors.
NARROWEST_ON_GPU = 64


@dataclass(frozen=True)
class KDAConfig:
    hidden: int
    heads: int
    width: int  # of a head's keys and values, and the rank of the two gates
    norm_eps: float


class KDA(Block):
    piecewise = True

    def __init__(self, builder: Builder, config: KDAConfig, norm: Norm) -> None:
        if config.width < NARROWEST_ON_GPU and builder.device.type == "cuda" and builder.dtype == torch.bfloat16:
            raise ConfigError(
                f"The delta attention heads have a head_dim of {config.width}, and the GPU kernels need "
                f"{NARROWEST_ON_GPU} or more. Use dtype='float32' or device='cpu'."
            )
        self.norm, self.width = norm, config.width
        self.heads = len(builder.group.share(config.heads, "delta attention heads"))
        hidden, width, channels = config.hidden, config.width, config.heads * config.width
        self.projections = builder.stack(
            *(builder.part(f"{name}_proj", channels, hidden, "rows") for name in "qkv"),
            *(builder.part(f"{name}_a_proj", width, hidden) for name in "fg"),
            builder.part("b_proj", config.heads, hidden, "rows"),
        )
        self.gates_up = builder.stack(*(builder.part(f"{name}_b_proj", channels, width, "rows") for name in "fg"))
        self.weights = _small_weights(builder, config)
        self.out = builder.output("o_proj", hidden, channels)
        self.storages = (
            builder.declare(State((self.heads, width, width), torch.float32)),
            builder.declare(Ring((3, self.heads, width), builder.dtype, history=TAPS - 1)),
            builder.declare(Ring((3, self.heads, width), torch.float32, history=0)),
            builder.declare(State((self.heads,), torch.int32)),
        )

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        heads, width = self.heads, self.width
        qkv, low_rank, beta = linear(x, self.projections, norm=self.norm).split(
            [3 * heads * width, 2 * width, heads], 1
        )
        gates = grouped_linear(low_rank.unflatten(1, (2, width)), self.gates_up)
        inputs = qkv.unflatten(1, (3, heads, width)), gates.unflatten(2, (heads, width)), beta
        out = x.new_empty(len(x), heads, width)
        batch.by_span(partial(self._attend, cache), *inputs, out)
        return linear(out.flatten(1), self.out, residual=residual)

    def _attend(self, cache: Cache, batch: Batch, qkv: Tensor, gates: Tensor, beta: Tensor, out: Tensor) -> None:
        inputs, slots = KDAInputs(qkv, gates, beta), KDACache(*(cache[storage] for storage in self.storages))
        if batch.num_decode_tokens:
            kda_recurrent(inputs, self.weights, slots, batch, out)
        if batch.cuts:
            kda_chunk_with_cuts(inputs, self.weights, slots, batch, out)
        elif batch.prefill_spans:
            kda_chunk(inputs, self.weights, slots, batch, out)


def _small_weights(builder: Builder, config: KDAConfig) -> KDAWeights:
    """Dummy decays are spread as a new model's are: rates from 1 to 16, times steps from 0.001 to 0.1."""
    heads, channels = config.heads, config.heads * config.width
    q_taps, k_taps, v_taps = (
        builder.tensor(
            f"{name}_conv1d.weight", (channels, TAPS), normal(TAPS**-0.5), split=True, stored_as=[(channels, 1, TAPS)]
        )
        for name in "qkv"
    )
    log_rate = builder.tensor("A_log", (heads,), _logarithms(1, 16), split=True, stored_as=[(1, 1, heads, 1)])
    decay_bias = builder.tensor("dt_bias", (channels,), _logarithms(0.001, 0.1), split=True)
    norm = builder.norm("o_norm", config.width, config.norm_eps)
    return KDAWeights(q_taps, k_taps, v_taps, log_rate, decay_bias, norm)


def _logarithms(low: float, high: float) -> Init:
    return lambda tensor, generator: tensor.uniform_(math.log(low), math.log(high), generator=generator)
