"""DSpark, the drafter of DeepSeek V4-Flash-0731 and V4.1: a few window-only layers that draft a block in one pass.

The block is the newest token and then noise tokens. All of them see one another, and a window of context rows, which
are made from the streams between some of the model's layers.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import normal
from latentserve.errors import ConfigError
from latentserve.layers.builder import Block, Builder
from latentserve.layers.compressed_attention import CompressedAttention
from latentserve.models.decoder import Decoder
from latentserve.models.deepseek_v4 import DeepSeekV4
from latentserve.models.deepseek_v41 import DeepSeekV41
from latentserve.models.raw_config import RawConfig
from latentserve.ops.batch import Batch
from latentserve.ops.compress.window import keep_last_rows, prepare_heads, share_windows
from latentserve.ops.embedding.reference import embed
from latentserve.ops.gemm.reference import linear
from latentserve.ops.mhc.reference import STREAMS
from latentserve.options import MOST_DRAFTS

Model = DeepSeekV4 | DeepSeekV41


class Context:
    """A `Tap` that writes each token's row of every stage to that stage's window, within the model's own step."""

    def __init__(self, builder: Builder, model: Model, stages: list[CompressedAttention], stops: list[int]) -> None:
        self.stops, self._stages, self._hidden = stops, stages, model.sizes.hidden
        self._merge = (builder / 0).linear("main_proj", self._hidden, len(stops) * self._hidden)
        self._norm = (builder / 0).norm("main_norm", self._hidden, model.sizes.norm_eps)
        shape = model.attention.head_dim, self._hidden
        self._kv = builder.stack(*((builder / stage).part("attn.wkv", *shape) for stage in range(len(stages))))

    def read(self, stream: Tensor) -> Tensor:
        return stream[:, : STREAMS * self._hidden].unflatten(1, (STREAMS, -1)).mean(1)

    def finish(self, readings: list[Tensor], batch: Batch, cache: Cache) -> None:
        kv = linear(linear(torch.cat(readings, 1), self._merge), self._kv, norm=self._norm)
        batch.by_span(partial(self._store, cache), kv)

    def _store(self, cache: Cache, batch: Batch, kv: Tensor) -> None:
        for stage, own in zip(self._stages, kv.chunk(len(self._stages), 1), strict=True):
            ring, no_heads = cache[stage.window], own[:, None][:, :0]
            keep_last_rows(ring, prepare_heads(no_heads, own, stage.kv_norm, stage.rope, ring, batch), batch)


class DSpark:
    """It shares the decoder's embedding and head. Every rank holds the Markov tables whole, to spare collectives."""

    def __init__(self, raw: RawConfig, model: Model, builder: Builder, decoder: Decoder, drafts: int) -> None:
        sizes, builder = model.sizes, builder / "mtp"
        self._decoder, self._entry, self._window = decoder, model.entry, model.attention.window
        # Fewer drafts are the first of a block as it was trained. More lengthen the block, as in vLLM.
        self.block = max(drafts, raw.integer("dspark_block_size", most=MOST_DRAFTS))
        self._noise = raw.integer("dspark_noise_token_id", least=0, most=sizes.vocab - 1)
        stops, stages = _tap_stops(raw, model, decoder), _count_stages(raw, sizes.layers)

        self._blocks = [each for stage in range(stages) for each in _stage_blocks(raw, model, builder / stage)]
        self._attentions = [each for each in self._blocks if isinstance(each, CompressedAttention)]
        decoder.tap = Context(builder, model, self._attentions, stops)

        last = builder / (stages - 1)
        self._exit, self._norm = model.exit(last), last.norm("norm", sizes.hidden, sizes.norm_eps)
        markov, shape = last / "markov_head", (sizes.vocab, raw.integer("dspark_markov_rank"))
        # One converter gives V4.1's tables the names of V4's.
        renamed = builder.loader.has(f"{markov.prefix}markov_w1.weight")
        codes, biases = ("markov_w1", "markov_w2") if isinstance(model, DeepSeekV4) or renamed else ("embed", "head")
        self._codes = markov.tensor(f"{codes}.weight", shape, normal(1), builder.dtype)
        self._biases = builder.loader.matrix([markov.part(biases, *shape)], quantisable=False)

    def draft(
        self, newest: Batch, cache: Cache, count: int, sample: Callable[[Tensor, int], Tensor]
    ) -> Iterator[Tensor]:
        """The `count` tokens that follow each of the batch's, each [sequences] int32.

        `sample(logits, n)` picks the n-th from its logits, which have a bias that depends on the token before.
        """
        sequences, previous = len(newest.token_ids), newest.token_ids
        hidden = self._exit(self._run_block(newest, cache)[: count * sequences])
        for index, logits in enumerate(self._decoder.project(hidden, self._norm).split(sequences)):
            logits = linear(embed(previous, self._codes), self._biases, residual=logits, out_dtype=torch.float32)
            previous = sample(logits, index)
            yield previous

    def _run_block(self, newest: Batch, cache: Cache) -> Tensor:
        """The streams of all sequences' first tokens, then of their second ones, and so on.

        The block's rows go to the windows' rings, past the context. Context rows replace them before they are in view.
        Layers with only a window read neither spans nor cache rows, so the batch has none for the block.
        """
        slots, tokens = newest.token_slots.repeat(self.block), self.block * len(newest.token_ids)
        ends = (newest.positions + (self.block - 1)).repeat(self.block)
        offsets = torch.arange(self.block, dtype=slots.dtype, device=slots.device)
        batch = replace(
            newest,
            token_ids=functional.pad(newest.token_ids, (0, tokens - len(newest.token_ids)), value=self._noise),
            positions=(newest.positions + offsets[:, None]).flatten(),
            token_slots=slots,
            num_decode_tokens=tokens,
            _memo={},
        )
        streams = self._entry(self._decoder.embed(batch.token_ids))  # without PDL, so the batch is complete after it
        share_windows(batch, ends, self._window, self.block, cache[self._attentions[0].window].shape[1])
        return self._decoder.run(self._blocks, streams, batch, cache)


def has_dspark(raw: RawConfig) -> bool:
    return any(key.startswith("dspark_") for key in raw.keys)


def _count_stages(raw: RawConfig, layers: int) -> int:
    """By the tail of `compress_ratios`: V4-Flash-0731's `num_nextn_predict_layers` still says 1."""
    ratios = raw.keys.get("compress_ratios")
    if not isinstance(ratios, list) or not ratios[layers:] or any(ratios[layers:]):
        raw.refuse("compress_ratios", f"a 0 for each of DSpark's stages after the {layers} layers")
    return len(ratios) - layers


def _stage_blocks(raw: RawConfig, model: Model, builder: Builder) -> list[Block]:
    if isinstance(model, DeepSeekV4):
        return model.blocks(builder, ratio=0, hashed=False)
    routed = raw.integer("dspark_n_routed_experts", model.moe.routed)
    top_k = raw.integer("dspark_num_experts_per_tok", model.moe.routing.top_k, most=routed)
    return model.blocks(builder, replace(model.moe, routed=routed, routing=replace(model.moe.routing, top_k=top_k)))


def _tap_stops(raw: RawConfig, model: Model, decoder: Decoder) -> list[int]:
    """V4's streams are read as they leave each target layer, and V4.1's before that layer's attention and experts."""
    key, layers = "dspark_target_layer_ids", model.sizes.layers
    ids = raw.keys.get(key)
    if not isinstance(ids, list) or not ids or ids != [layer for layer in range(layers) if layer in ids]:
        raw.refuse(key, f"an ascending list of layers below {layers}")
    starts, blocks_after = decoder.layer_starts, 0 if isinstance(model, DeepSeekV4) else 2
    if starts.get(ids[0] + 1, -1) < blocks_after:
        raise ConfigError(
            f"It reads the streams from layer {ids[0]} on, and the last pipeline stage, on which it runs, starts at "
            f"layer {min(starts)}. Lower pipeline_parallel_size."
        )
    return [starts[layer + 1] - blocks_after for layer in ids]
