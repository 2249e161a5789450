"""Which blocks the warm-up may leave out."""

import pytest
import torch

from benchmarks.shapes import shape, write_shape
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import find_place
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


def test_the_checkpoints_names_do_not_tell_blocks_apart():
    assert distinct_blocks("deepseek-v4-flash").count("CompressedAttention") == 3  # one for each ratio


def test_a_layer_with_one_matrix_in_another_format_is_no_repeat():
    fp8 = shape("deepseek-v3")["quantization_config"]
    mixed = fp8 | {"modules_to_not_convert": ["model.layers.5.self_attn.o_proj"]}
    assert distinct_blocks("deepseek-v3").count("MLA") == 1
    assert distinct_blocks("deepseek-v3", quantization_config=mixed).count("MLA") == 2


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, False),
        ({"data": 2}, False),
        ({"tensor": 2}, True),
        ({"pipeline": 2}, True),
        ({"data": 2, "expert": True}, True),
    ],
)
def test_only_ranks_that_share_a_model_must_warm_up_in_step(sizes, expected):
    assert find_place(Layout(**sizes), 0).has_collectives == expected
