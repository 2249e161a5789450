"""Every kernel compiles for each card, at real shapes, within that card's shared memory."""

import pytest
import torch

from benchmarks.shapes import shape
from latentserve.layers.rope import RopeConfig
from latentserve.ops.gqa.reference import gqa_attention, rotate_and_store
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla.reference import mla_decode, mla_prefill, store_and_absorb
from latentserve.ops.norm.reference import Norm
from latentserve.ops.sparse.reference import Selection, sparse_attention
from latentserve.ops.sparse.widen import Pages, widen_pages
from latentserve.ops.weight import Weight
from tests.support.batches import make_batch
from tests.support.offline import all_cards, assert_compiles, every_card, warm_up_model


def latent_model(name, kv_cache_dtype="auto"):
    warm_up_model(shape(name, layers=2), kv_cache_dtype=kv_cache_dtype)


@all_cards
def test_deepseek_v2_lite(capability):
    assert_compiles(latent_model, capability, "deepseek-v2-lite")


def other_attention():
    """What DeepSeek-V2-Lite does not reach: wider and more heads, eight-bit rows, and grouped queries."""
    with torch.device("cpu"):
        batch, rope = make_batch([(70, 1)] * 5 + [(0, 40)], "cpu"), RopeConfig(64, 1e4, False).build("cpu")

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    def rows(width, parts, dtype):
        return CacheRows(empty(64, width).to(dtype), torch.empty(64, parts) if dtype.itemsize == 1 else None)

    for heads, nope, value, dtype in [(20, 192, 256, torch.bfloat16), (128, 128, 128, torch.float8_e4m3fn)]:
        q, cache = empty(45, heads, nope + 64), rows(576, 2, dtype)
        kv_up = Weight(empty(heads * (nope + value), 512), heads * (nope + value), 512)
        q_latent = store_and_absorb(q, empty(45, 576), Norm(empty(512), 1e-6), rope, kv_up, cache, batch, 5)
        mla_decode(q_latent, q[:5, :, nope:], cache, batch, 0.1)
        mla_prefill(q, kv_up, cache, batch, 0.1, empty(45, heads, value))
        rotate_and_store(empty(45, 15, 64), 9, rope, rows(384, 6, dtype), batch)
        gqa_attention(empty(45, 9, 64), rows(384, 6, dtype), batch, 0.1)
    mla_decode(q_latent, q[:5, :, nope:], rows(576, 2, torch.bfloat16), batch, 0.1)
    selection = Selection(empty(64).int(), empty(4, 2).int())
    source = rows(576, 2, torch.float8_e4m3fn), selection
    widen_pages(source, Pages(empty(3).int(), empty(9).int()), 64, [512, 64], torch.bfloat16)
    for tokens, heads in [(4, 16), (4, 128), (64, 128)]:
        sparse_attention(empty(tokens, heads, 512), empty(tokens, heads, 64), [source], 0.1, decode=True)


@every_card
def test_other_attention(capability):
    assert_compiles(other_attention, capability)


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("name", ["glm-4.7-flash", "deepseek-v2", "smollm2-135m"])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_other_models(capability, name, kv_cache_dtype):
    assert_compiles(latent_model, capability, name, kv_cache_dtype)
