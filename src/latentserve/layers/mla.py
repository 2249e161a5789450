"""Multi-head latent attention (MLA)."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Block, Builder
from latentserve.layers.kv_cache import KVCache
from latentserve.layers.rope import RopeConfig
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.reference import grouped_linear, linear
from latentserve.ops.mla.reference import mla_decode, mla_prefill, store_and_absorb
from latentserve.ops.norm.reference import Norm


@dataclass(frozen=True)
class MLAConfig:
    hidden: int
    heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    rope: RopeConfig | None
    scale: float
    latent_norm_eps: float
    gate: Literal["head", "channel"] | None = None  # what of the output is scaled by a sigmoid of the input


class MLA(Block):
    piecewise = True

    def __init__(self, builder: Builder, config: MLAConfig, norm: Norm | None) -> None:
        self.config, self.norm = config, norm
        self.heads = len(builder.group.share(config.heads, "attention heads"))
        self.row_dim = config.kv_rank + config.rope_dim
        q_rows = config.heads * (config.nope_dim + config.rope_dim)
        self.q_up = None
        if config.q_rank is None:
            q_part = builder.part("q_proj", q_rows, config.hidden, "rows")
        else:
            q_part = builder.part("q_a_proj", config.q_rank, config.hidden)
            self.q_norm = builder.norm("q_a_layernorm", config.q_rank, config.latent_norm_eps)
            self.q_up = builder.linear("q_b_proj", q_rows, config.q_rank, "rows")
        self.q_kv = builder.stack(q_part, builder.part("kv_a_proj_with_mqa", self.row_dim, config.hidden))
        self.kv_norm = builder.norm("kv_a_layernorm", config.kv_rank, config.latent_norm_eps)
        kv_rows = config.heads * (config.nope_dim + config.v_dim)
        self.kv_up = builder.linear("kv_b_proj", kv_rows, config.kv_rank, "rows")
        self.out = builder.output("o_proj", config.hidden, config.heads * config.v_dim)
        self.gate = None
        if config.gate:
            gates = config.heads * (config.v_dim if config.gate == "channel" else 1)
            self.gate = builder.loader.matrix([builder.part("g_proj", gates, config.hidden, "rows")], quantisable=False)
        self.rope = config.rope.build(builder.device) if config.rope else None
        self.latents = KVCache(builder, self.row_dim, parts=2 if config.rope_dim else 1)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        q, kv = self.project_down(x)
        out = x.new_empty(len(x), self.heads, self.config.v_dim)
        batch.by_span(partial(self.attend, cache), self.project_up(q), kv, out)
        return self.project_out(x, out, residual)

    def project_out(self, x: Tensor, out: Tensor, residual: Tensor | None) -> Tensor:
        if self.gate is not None:
            dtype = torch.float32 if self.config.gate == "head" else None  # a wide gate stays in x's type, for cuBLAS
            out *= linear(x, self.gate, norm=self.norm, out_dtype=dtype).sigmoid_().unflatten(1, (self.heads, -1))
        return linear(out.flatten(1), self.out, residual=residual)

    def project_down(self, x: Tensor, normed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The input of `project_up`, and kv. `normed` receives the normed x."""
        q_kv = linear(x, self.q_kv, norm=self.norm, normed=normed)
        return q_kv[:, : -self.row_dim], q_kv[:, -self.row_dim :]

    def project_up(self, q: Tensor, q_normed: Tensor | None = None) -> Tensor:
        """[tokens, heads, nope_dim + rope_dim]. `q_normed` receives the normed query latent."""
        if self.q_up is not None:
            q = linear(q, self.q_up, norm=self.q_norm, normed=q_normed)
        return q.unflatten(1, (self.heads, -1))

    def attend(self, cache: Cache, batch: Batch, q: Tensor, kv: Tensor, out: Tensor) -> None:
        """Cache kv, and attend over the whole context into out, [tokens, heads, v_dim]."""
        config, decodes, rows = self.config, batch.num_decode_tokens, self.latents.rows(cache)
        q_latent = store_and_absorb(q, kv, self.kv_norm, self.rope, self.kv_up, rows, batch, decodes)
        if decodes:
            latent = mla_decode(q_latent, q[:decodes, :, config.nope_dim :], rows, batch, config.scale)
            grouped_linear(latent, self.kv_up, skip=config.nope_dim, out=out[:decodes])
        if batch.prefill_spans:
            mla_prefill(q, self.kv_up, rows, batch, config.scale, out)
