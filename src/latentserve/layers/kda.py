"""Kimi Delta Attention (KDA): a recurrent state in the sequence's slot, and no pages."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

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

# Below this, the ptxas of Triton 3.6 gives the chunked kernel's GEMMs wrong shared-memory descriptors.
NARROWEST_ON_GPU = 64
_ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class KDAConfig:
    hidden: int
    heads: int
    head_dim: int  # of keys and values
    norm_eps: float
    floor: float | None = None  # of log(decay), which then has the bounded form
    # The gates, of the decay (f) and the output (g), that pass through `head_dim` values. Any other is one matrix.
    low_rank_gates: Literal["fg", "f", ""] = "fg"
    spare_rates: bool = False  # `A_log` may be stored with `head_dim` values, of which the heads take the first


class KDA(Block):
    piecewise = True

    def __init__(self, builder: Builder, config: KDAConfig, norm: Norm | None) -> None:
        if config.head_dim < NARROWEST_ON_GPU and builder.device.type == "cuda" and builder.dtype == torch.bfloat16:
            raise ConfigError(
                f"The delta attention heads have a head_dim of {config.head_dim}, and the GPU kernels need "
                f"{NARROWEST_ON_GPU} or more. Use dtype='float32' or device='cpu'."
            )
        self.norm, self.head_dim, self.floor = norm, config.head_dim, config.floor
        self.heads = len(builder.group.share(config.heads, "delta attention heads"))
        hidden, dim, channels = config.hidden, config.head_dim, config.heads * config.head_dim
        low_rank = config.low_rank_gates
        parts = [builder.part(f"{name}_proj", channels, hidden, "rows") for name in "qkv"]
        parts += [builder.part(f"{name}_a_proj", dim, hidden) for name in low_rank]
        parts += [builder.part(f"{name}_proj", channels, hidden, "rows") for name in "fg" if name not in low_rank]
        parts.append(builder.part("b_proj", config.heads, hidden, "rows"))
        # Unread rows that align the output's, which cuBLAS's fast kernels need. They would cut a format's blocks.
        if (spare := -self.heads % _ROW_ALIGNMENT) and builder.loader.scheme.declared(parts[0].module) is None:
            parts.append(parts[0]._replace(rows=range(spare)))
        self.projections = builder.stack(*parts)
        own = self.heads * dim
        self.widths = 3 * own, len(low_rank) * dim, (2 - len(low_rank)) * own, self.heads
        ups = [builder.part(f"{name}_b_proj", channels, dim, "rows") for name in low_rank]
        self.gates_up = builder.stack(*ups) if ups else None
        self.weights = _small_weights(builder, config)
        self.out = builder.output("o_proj", hidden, channels)
        self.storages = (
            builder.declare(State((self.heads, dim, dim), torch.float32)),
            builder.declare(Ring((3, self.heads, dim), builder.dtype, history=TAPS - 1)),
            builder.declare(Ring((3, self.heads, dim), torch.float32, history=0)),
            builder.declare(State((self.heads,), torch.int32)),
        )

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        heads, dim = self.heads, self.head_dim
        projected = linear(x, self.projections, norm=self.norm)[:, : sum(self.widths)]
        qkv, low_rank, full_rank, beta = projected.split_with_sizes(self.widths, 1)
        gates = full_rank.unflatten(1, (full_rank.shape[1] // (heads * dim), heads * dim)).unbind(1)
        if self.gates_up is not None:
            gates = grouped_linear(low_rank.unflatten(1, (-1, dim)), self.gates_up).unbind(1) + gates
        inputs = qkv.unflatten(1, (3, heads, dim)), *(gate.unflatten(1, (heads, dim)) for gate in gates), beta
        out = x.new_empty(len(x), heads, dim)
        batch.by_span(partial(self._attend, cache), out, *inputs)
        return linear(out.flatten(1), self.out, residual=residual)

    def _attend(self, cache: Cache, batch: Batch, out: Tensor, *projections: Tensor) -> None:
        inputs, slots = KDAInputs(*projections), KDACache(*(cache[storage] for storage in self.storages))
        if batch.num_decode_tokens:
            kda_recurrent(inputs, self.weights, slots, batch, out, self.floor)
        if batch.cuts:
            kda_chunk_with_cuts(inputs, self.weights, slots, batch, out, self.floor)
        elif batch.prefill_spans:
            kda_chunk(inputs, self.weights, slots, batch, out, self.floor)


def _small_weights(builder: Builder, config: KDAConfig) -> KDAWeights:
    """Dummy decays follow the usual initialisation: A from 1 to 16, and dt from 0.001 to 0.1."""
    heads, channels = config.heads, config.heads * config.head_dim
    q_taps, k_taps, v_taps = (
        builder.tensor(
            f"{name}_conv1d.weight", (channels, TAPS), normal(TAPS**-0.5), split=True, stored_as=[(channels, 1, TAPS)]
        )
        for name in "qkv"
    )
    rates = (max(heads, config.head_dim),) if config.spare_rates else (1, 1, heads, 1)
    log_rate = builder.tensor("A_log", (heads,), _log_uniform(1, 16), split=True, stored_as=[rates])
    decay_bias = builder.tensor("dt_bias", (channels,), _log_uniform(0.001, 0.1), split=True)
    norm = builder.norm("o_norm", config.head_dim, config.norm_eps)
    return KDAWeights(q_taps, k_taps, v_taps, log_rate, decay_bias, norm)


def _log_uniform(low: float, high: float) -> Init:
    return lambda tensor, generator: tensor.uniform_(math.log(low), math.log(high), generator=generator)
