"""What the tests of the indexer and of sparse attention share."""

import pytest
import torch

from latentserve.ops.kv.rows import CacheRows
from tests.support.kernels import DEVICE, paths_of, rand


@pytest.fixture(params=[90, 89, 80], ids="sm_{}".format)
def any_card(request):
    with paths_of(request.param):
        yield


def empty_cache(rows, widths, dtype):
    """Full of NaN."""
    values = torch.empty(rows, sum(widths), dtype=dtype, device=DEVICE)
    values.view(torch.uint8).fill_(255)
    return CacheRows(values, torch.full((rows, len(widths)), torch.nan, device=DEVICE) if dtype.itemsize == 1 else None)


def random_cache(rows, widths, dtype, written):
    """Only the rows `written` hold numbers."""
    cache = empty_cache(rows, widths, dtype)
    cache.write(written.long(), [rand(len(written), width) for width in widths])
    return cache


def listed(selection):
    rows = selection.rows.tolist()
    return [rows[first : first + count] for first, count in selection.ranges.tolist()]
