"""Which blocks the warm-up may leave out."""

import pytest
import torch

from benchmarks.shapes import shape, write_shape
from latentserve.models.assembly import assemble
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import ALONE, Place, find_place
from latentserve.runner.startup import warmup


def build(name, place=ALONE, **overrides):
    options = EngineOptions(write_shape(name, 8), load_format="dummy", hf_overrides=overrides)
    return assemble(ModelSource(options), torch.device("meta"), torch.bfloat16, place).decoder


def distinct_blocks(name, **overrides):
    decoder = build(name, **overrides)
    blocks = list(decoder.blocks)
    excerpt = decoder.excerpt(warmup.distinct_blocks(decoder, ALONE))
    assert decoder.blocks == blocks
    return [type(block).__name__ for block in excerpt.blocks]


def test_one_block_of_each_kind_is_kept():
    assert distinct_blocks("kimi-linear-48b") == ["KDA", "MLP", "MoE", "MLA"]


def test_the_checkpoints_names_do_not_tell_blocks_apart():
    assert distinct_blocks("deepseek-v4-flash").count("CompressedAttention") == 3  # one for each ratio


def test_a_layer_with_one_matrix_in_another_format_is_no_repeat():
    fp8 = shape("deepseek-v3")["quantization_config"]
    mixed = fp8 | {"modules_to_not_convert": ["model.layers.5.self_attn.o_proj"]}
    assert distinct_blocks("deepseek-v3").count("MLA") == 1
    assert distinct_blocks("deepseek-v3", quantization_config=mixed).count("MLA") == 2


def test_a_stage_keeps_the_blocks_that_any_of_its_ranks_keeps():
    decoder = build("kimi-linear-48b")
    own = warmup.distinct_blocks(decoder, ALONE)
    others = [[0, 0, 1, 9], [1, 0, 1, 11]]  # each with its stage first
    assert warmup.distinct_blocks(decoder, Place(gather=lambda values: [values, *others])) == [*own, 9]


@pytest.mark.parametrize("sizes", [{"tensor": 2}, {"tensor": 2, "data": 2, "expert": True}])
def test_a_rank_keeps_as_few_blocks_as_a_whole_model(sizes):
    place = find_place(Layout(**sizes), 1)
    expected = warmup.distinct_blocks(build("deepseek-v4-flash"), ALONE)
    assert warmup.distinct_blocks(build("deepseek-v4-flash", place), place) == expected
