"""The least that a step must read and compute, counted from a decoder's own layers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from latentserve.cache.storage import State
from latentserve.layers.builder import Builder
from latentserve.layers.gqa import GQA
from latentserve.layers.mla import MLA
from latentserve.layers.moe import MoE
from latentserve.models.decoder import Decoder
from latentserve.ops.weight import Quantised, Weight


@dataclass
class Costs:
    """Routing is taken to be even. What sparse and compressed attention read and compute is left out."""

    fixed_bytes: float = 0  # weights that every step reads
    routed: list[tuple[int, int, float]] = field(default_factory=list)  # by layer: experts, chosen, bytes of one
    cache_bytes: float = 0  # read for each token of context
    state_bytes: float = 0  # read and written for each sequence
    token_flops: float = 0
    pair_flops: float = 0  # for each query and key, in prefill

    def step_bytes(self, tokens: int, sequences: int, context: float) -> float:
        touched = sum(size * experts * (1 - (1 - chosen / experts) ** tokens) for experts, chosen, size in self.routed)
        return self.fixed_bytes + touched + sequences * (context * self.cache_bytes + self.state_bytes)

    def prompt_flops(self, tokens: int) -> float:
        return tokens * self.token_flops + tokens**2 / 2 * self.pair_flops


def count_costs(decoder: Decoder, builder: Builder) -> Costs:
    costs = Costs(fixed_bytes=_bytes(decoder.head))
    states = (storage for storage in builder.storages if isinstance(storage, State))
    costs.state_bytes = 2 * sum(math.prod(state.shape) * state.dtype.itemsize for state in states)
    for part in _parts(decoder.blocks):
        if isinstance(part, Weight):
            costs.fixed_bytes += _bytes(part)
            costs.token_flops += 2 * part.rows * part.columns
        elif isinstance(part, MoE):
            config, experts = part.config, part.experts
            size, joined = (_bytes(experts.gate_up) + _bytes(experts.down)) / experts.number, experts.shared
            costs.fixed_bytes += joined * size
            costs.routed.append((config.routed, config.routing.top_k, size))
            costs.token_flops += (config.routing.top_k + joined) * 6 * config.hidden * config.intermediate_size
        elif type(part) is MLA:
            costs.cache_bytes += part.row_dim * builder.cache_dtype.itemsize
            costs.pair_flops += 2 * (part.kv_up.rows + part.heads * part.config.rope_dim)
        elif isinstance(part, GQA):
            costs.cache_bytes += (part.qkv.rows - part.heads * part.head_dim) * builder.cache_dtype.itemsize
            costs.pair_flops += 4 * part.heads * part.head_dim
    return costs


def _parts(holder: object) -> Iterator[object]:
    """Every layer and dense weight below this one."""
    for part in holder if isinstance(holder, list) else vars(holder).values():
        if isinstance(part, Weight):
            yield part
        elif type(part).__module__.startswith("latentserve.layers") and hasattr(part, "__dict__"):
            yield part
            yield from _parts(part)


def _bytes(weight: Weight) -> int:
    return weight.values.nbytes + (weight.scales.nbytes if isinstance(weight, Quantised) else 0)
