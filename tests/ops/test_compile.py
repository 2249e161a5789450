"""Every kernel compiles for each card, at real shapes, within that card's shared memory."""

import pytest

from benchmarks.shapes import shape
from tests.support.offline import assert_compiles, every_card, rehearse_model


def latent_model(name, kv_cache_dtype="auto"):
    rehearse_model(shape(name, layers=2), kv_cache_dtype=kv_cache_dtype)


@every_card
def test_deepseek_v2_lite(capability):
    assert_compiles(latent_model, capability, "deepseek-v2-lite")


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("name", ["glm-4.7-flash", "deepseek-v2", "smollm2-135m"])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_other_models(capability, name, kv_cache_dtype):
    assert_compiles(latent_model, capability, name, kv_cache_dtype)
