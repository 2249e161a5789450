"""Which blocks the warmup may leave out."""

import torch

from benchmarks.shapes import shape, write_shape
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.runner.startup.warmup import without_repeats


def distinct_blocks(name, **overrides):
    options = EngineOptions(write_shape(name, 8), load_format="dummy", hf_overrides=overrides)
    decoder, _ = ModelSource(options).build(torch.device("meta"), torch.bfloat16)
    blocks = list(decoder.blocks)
    with without_repeats(decoder):
        names = [type(block).__name__ for block in decoder.blocks]
    assert decoder.blocks == blocks
    return names


def test_one_block_of_each_kind_is_kept():
    assert distinct_blocks("kimi-linear-48b") == ["KDA", "MLP", "MoE", "MLA"]


def test_a_layer_with_one_matrix_in_another_format_is_no_repeat():
    fp8 = shape("deepseek-v3")["quantization_config"]
    mixed = fp8 | {"modules_to_not_convert": ["model.layers.5.self_attn.o_proj"]}
    assert distinct_blocks("deepseek-v3").count("MLA") == 1
    assert distinct_blocks("deepseek-v3", quantization_config=mixed).count("MLA") == 2
