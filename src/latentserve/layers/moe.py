"""The MoE block: a router, routed experts and shared experts."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import Part, constant
from latentserve.layers.builder import RESIDUAL_GAIN, Block, Builder
from latentserve.layers.mlp import MLP, USUAL_NAMES, ProjectionNames
from latentserve.ops.batch import Batch
from latentserve.ops.embedding.reference import embed
from latentserve.ops.gemm.reference import Limit, linear
from latentserve.ops.moe.reference import Routing, route, run_experts
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.runtime.branch import aside, rejoin


class LatentConfig(NamedTuple):
    width: int
    norm_eps: float


@dataclass(frozen=True)
class MoEConfig:
    hidden: int
    intermediate_size: int  # of one expert
    routed: int
    shared: int
    routing: Routing
    bias_name: str | None  # of the router's selection bias, if it has one
    routed_names: ProjectionNames = USUAL_NAMES
    shared_names: ProjectionNames = USUAL_NAMES
    limit: Limit = None
    latent: LatentConfig | None = None  # if the routed experts work on a narrower vector than `hidden`


class LatentProjections:
    """Into the routed experts' width, and back through a norm."""

    def __init__(self, builder: Builder, config: LatentConfig, hidden: int) -> None:
        self._group, self._share = builder.group, builder.group.share(config.width, "channels of the experts' input")
        down = builder.part("routed_expert_down_proj", config.width, hidden)
        up = builder.part("routed_expert_up_proj", hidden, config.width, "columns")
        self.down = builder.loader.matrix([down], quantisable=False)
        self.norm = builder.norm("routed_expert_norm", config.width, config.norm_eps)
        self.up = builder.loader.matrix([up], gain=RESIDUAL_GAIN, quantisable=False)

    def widen(self, partial_sum: Tensor, residual: Tensor | None) -> Tensor:
        """The norm needs the ranks' whole sum. Each then widens its share of the channels, into a partial sum."""
        normed = rms_norm(self._group.all_reduce(partial_sum), self.norm)
        return linear(normed[:, self._share.start : self._share.stop], self.up, residual=residual)


class MoE(Block):
    """Shared experts that are stored like the routed ones are stacked with them, which saves two launches."""

    piecewise = True

    def __init__(
        self, builder: Builder, config: MoEConfig, norm: Norm | None, hash_table: Tensor | None = None
    ) -> None:
        """`hash_table`, [vocabulary, top_k], names each token's experts. The router then only weighs them."""
        self.config, self.norm, self.hash_table = config, norm, hash_table
        self.router = builder.loader.matrix([builder.part("gate", config.routed, config.hidden)], quantisable=False)
        self.bias = builder.tensor(config.bias_name, (config.routed,), constant(0)) if config.bias_name else None

        self._ranks = ranks = builder.expert_ranks
        owned, home = (ranks.owned(config.routed), builder.unsplit()) if ranks else (range(config.routed), builder)
        self.latent = LatentProjections(builder, config.latent, config.hidden) if config.latent else None
        narrowed = replace(config, hidden=config.latent.width) if config.latent else config
        parts = _routed_parts(home / "experts", narrowed, owned)
        within = builder / "shared_experts"
        shared = [_expert_parts(within, config, config.shared_names, e, config.shared) for e in range(config.shared)]
        self.shared, self.joined = None, 0
        if shared and not ranks and not self.latent and builder.loader.stackable(parts[0][2], shared[-1][2]):
            parts, self.joined = parts + shared, config.shared
        elif shared:
            size = config.shared * config.intermediate_size
            self.shared = MLP(within, config.hidden, size, None, config.shared_names, config.limit)
        experts = builder.experts(parts, self.joined)
        self.experts = experts._replace(limit=config.limit, ranks=config.routed // len(owned))

        builder.moe_layers.append(builder.prefix)
        self.counter = None
        if builder.count_expert_tokens:
            self.counter = torch.zeros(config.routed, dtype=torch.int64, device=builder.device)
            builder.expert_counters[builder.prefix] = self.counter

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        chosen = None if self.hash_table is None else embed(batch.token_ids, self.hash_table)
        normed = x.new_empty(x.shape) if self.norm else x
        logits = linear(x, self.router, norm=self.norm, normed=normed if self.norm else None, out_dtype=torch.float32)
        if self.shared is not None:
            with aside():  # until the routed experts need the residual
                residual = self.shared(normed, batch, cache, residual)
        routing = self.config.routing
        ids, weights = route(logits, routing, batch.token_slots, bias=self.bias, chosen=chosen, shared=self.joined)
        if self.counter is not None:
            routed = ids[:, : routing.top_k].flatten()
            self.counter.index_add_(0, routed.clamp(min=0), (routed >= 0).long())
        if self.latent is None:
            return self._routed(normed, ids, weights, residual, batch)
        return self.latent.widen(self._routed(linear(normed, self.latent.down), ids, weights, None, batch), residual)

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        if self._ranks:
            rejoin()
            return self._ranks.run(x, ids, weights, self.experts, residual, batch)
        return run_experts(x, ids, weights, self.experts, residual)


def _routed_parts(builder: Builder, config: MoEConfig, owned: range) -> list[tuple[Part, Part, Part]]:
    """They differ only in name. A plan asks for up to 82,432 experts for each layout, so the rest is found once."""
    gate, up, down = zip(config.routed_names, _expert_parts(builder, config, config.routed_names), strict=True)

    def of(expert: int, name: str, like: Part) -> Part:
        return Part(f"{builder.prefix}{expert}.{name}", *like[1:])

    return [(of(expert, *gate), of(expert, *up), of(expert, *down)) for expert in owned]


def _expert_parts(
    builder: Builder, config: MoEConfig, names: ProjectionNames, index: int = 0, count: int = 1
) -> tuple[Part, Part, Part]:
    """Gate, up and down of one expert, out of `count` that are stored as one wide MLP."""
    size = config.intermediate_size
    share = builder.group.share(size, "channels of an expert")
    channels = range(index * size + share.start, index * size + share.stop)
    gate, up = (builder.part(name, count * size, config.hidden)._replace(rows=channels) for name in names[:2])
    return gate, up, builder.part(names[2], config.hidden, count * size)._replace(columns=channels)
