"""What a layout asks of each rank, found by building the model from its config without allocating anything."""

import math
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from latentserve.errors import ConfigError
from latentserve.models.assembly import META, Assembly, assemble
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout, layouts_of
from latentserve.parallel.place import find_place
from latentserve.runner.startup.memory import GPU_TOKEN_BUDGET

_MOST_SUGGESTIONS = 6
# Start-up measures a step's peak. These stand in for that measurement.
_HIDDEN_COPIES = 16  # of each token's hidden state, most of them the outputs of its experts
_EXCHANGE_COPIES = 3  # of every replica's tokens: as they arrive, as results, and as they return
_LOGIT_COPIES = 4  # of each sequence's logits, in the sampler's stages


def sketch_stages(source: ModelSource, layout: Layout, dtype: torch.dtype) -> list[Assembly]:
    """One rank of each stage. Raises a `ConfigError` if the layout does not divide the model."""
    shard = min(1, layout.tensor - 1)  # shards are alike, but the first begins on every block's boundary
    ranks = [layout.rank(stage, 0, shard) for stage in range(layout.pipeline)]
    stages = [assemble(source, META, dtype, find_place(layout, rank)) for rank in ranks]
    if layout.expert and not any(stage.builder.moe_layers for stage in stages):
        raise ConfigError("The model has no experts for enable_expert_parallel to deal out.")
    return stages


def working_bytes(source: ModelSource, layout: Layout, dtype: torch.dtype) -> int:
    """The peak of the layers or of the sampler, and the sampler's token counts, which are as large as the logits."""
    options, sizes = source.options, source.architecture.sizes
    logits = options.max_num_seqs * sizes.vocab * 4
    copies = _HIDDEN_COPIES + _EXCHANGE_COPIES * layout.data * layout.exchanges_tokens
    growth = stream_bytes(source, dtype, sizes.layers) - stream_bytes(source, dtype, 0)  # it is copied as it grows
    token = copies * sizes.hidden * dtype.itemsize + 2 * growth
    return max((options.max_num_batched_tokens or GPU_TOKEN_BUDGET) * token, _LOGIT_COPIES * logits) + logits


def stream_bytes(source: ModelSource, dtype: torch.dtype, layer: int) -> int:
    """What a token carries into this layer."""
    shape, stream_dtype = source.architecture.stream(dtype, layer)
    return math.prod(shape) * stream_dtype.itemsize


def check_layout(options: EngineOptions, layout: Layout) -> Path:
    """First the layout against the config, and only then, after any download, the checkpoint as a whole.

    Returns the model's folder.
    """
    config = ModelSource(replace(options, load_format="dummy"))
    if problem := _problem(config, layout):
        if own_fault := _problem(config, Layout()):
            raise ConfigError(own_fault)
        working = islice((each for each in layouts_of(layout.ranks) if not _problem(config, each)), _MOST_SUGGESTIONS)
        raise ConfigError(
            f"{problem} With {layout.ranks} ranks, use one of: {'; '.join(map(str, working))}. "
            "`latentserve plan` shows all that work, and which of them fit."
        )
    source = ModelSource(options)
    source.build(META, torch.bfloat16)
    return source.folder


def _problem(source: ModelSource, layout: Layout) -> str | None:
    try:
        sketch_stages(source, layout, torch.bfloat16)
    except ConfigError as error:
        return str(error)
    return None
