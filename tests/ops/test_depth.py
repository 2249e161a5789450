import pytest
import torch

from latentserve.ops.depth.reference import DepthQuery, attend_over_depth
from latentserve.ops.norm.reference import Norm
from tests.support.kernels import ON_GPU, assert_close, padded, rand, random_norm

SIZES = [(1, 1, 72), (3, 2, 1088), (5, 9, 72)] + [(1, 9, 7168), (300, 5, 256), (2000, 9, 7168)] * ON_GPU


def random_query(hidden, sharpness=2.0):
    """With an epsilon at which leaving it out shows."""
    return DepthQuery(rand(hidden) * sharpness * hidden**-0.5, Norm(1 + 0.2 * rand(hidden), 0.1))


@pytest.mark.parametrize(("updates", "normalises"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize(("tokens", "count", "hidden"), SIZES)
def test_matches_the_reference(tokens, count, hidden, updates, normalises, poisoned_memory):
    items, query = (rand(tokens, count, hidden) * rand(tokens, count, 1).exp()).flatten(1), random_query(hidden)
    settings = {"update": padded(rand(tokens, hidden)) if updates else None}
    settings["norm"] = random_norm(hidden) if normalises else None
    expected_items = items.clone()
    expected = attend_over_depth.reference(expected_items, query, **settings)
    assert_close(attend_over_depth.kernel(items, query, **settings), expected)
    assert torch.equal(items, expected_items)


@pytest.mark.parametrize(
    "version", [attend_over_depth.reference, attend_over_depth.kernel], ids=["reference", "kernel"]
)
def test_a_sharp_query_picks_one_item_as_it_is(version):
    query, items = random_query(256, sharpness=1000), 3 * rand(4, 4, 256)
    items[range(4), range(4)] = 5 * query.projection.sign()
    assert_close(version(items.flatten(1), query), 5 * query.projection.sign().expand(4, -1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_stays_finite_and_a_nan_stays_in_its_token():
    items = 0 * rand(3, 3 * 64)
    items[1, 70] = torch.nan
    out = attend_over_depth.kernel(items, random_query(64), norm=random_norm(64))
    assert not out[0::2].any() and out[1].isnan().all()
