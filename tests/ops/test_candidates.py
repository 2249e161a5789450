"""Selection in two levels, against masks over all scores."""

import pytest
import torch
from torch.nn import functional

from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.ops.sparse.candidates import Candidates, select_and_nominate, select_within
from latentserve.ops.sparse.reference import IndexQueries
from tests.support.batches import make_batch, pages_needed
from tests.support.kernels import DEVICE, DTYPE, ON_GPU
from tests.support.sparse import listed

PAGE = 256
SMALL, PUBLISHED = (Candidates(4, 8), 6), (Candidates(2048, 8), 512)
STEPS = [(SMALL, 1, [(0, 1), (30, 4), (300, 2)], 2), (SMALL, 2, [(0, 1), (58, 17)], 0)]
STEPS += [(PUBLISHED, 1, [(0, 1), (16380, 7), (70000, 2)], 3), (PUBLISHED, 1, [(9, 1), (40000, 40)], 0)] * ON_GPU


def integers(*shape, dtype):
    """Sums of these are exact, so kernels rank as the test does, and ties are common."""
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype)


def best(scores, count):
    ranked = scores.sort(descending=True, stable=True)
    return ranked.indices[:count][ranked.values[:count] > -torch.inf].sort().values


@pytest.mark.parametrize("kernels", [False, True], ids=["reference", "kernels"])
@pytest.mark.parametrize(("sizes", "ratio", "spans", "padding"), STEPS)
def test_later_indexers_choose_within_the_best_blocks(sizes, ratio, spans, padding, kernels, poisoned_memory):
    (candidates, k), batch = sizes, make_batch(spans, DEVICE, padding=padding, page_size=PAGE)
    tokens, dtype = len(batch.positions), torch.float8_e4m3fn if ON_GPU else DTYPE
    values = integers(pages_needed(spans, PAGE) * PAGE // ratio, 64, dtype=dtype)
    keys = CacheRows(values, torch.ones(len(values), 1, device=DEVICE))
    first, second = (
        IndexQueries(integers(tokens, 16, 64, dtype=dtype), integers(tokens, 16, dtype=torch.float32).abs() + 1)
        for _ in range(2)
    )
    with use_kernels(kernels):
        own, nominated = select_and_nominate(first, keys, batch, k, ratio, candidates)
        later = select_within(second, keys, batch, k, ratio, candidates, nominated)
    own, later = listed(own), listed(later)
    for span in batch.host_spans():
        for token, position in enumerate(range(span.start, span.end), span.row):
            rows = batch.context_rows(span, ratio)[: (position + 1) // ratio]
            seen = values.float()[rows].T
            scores, others = (q.weights[token] @ (q.values[token].float() @ seen).relu() for q in (first, second))
            assert own[token] == rows[best(scores, k)].tolist()
            blocks = functional.pad(scores, (0, -len(scores) % candidates.size)).view(-1, candidates.size).amax(1)
            blocks[-1:] = torch.inf
            allowed = torch.isin(
                torch.arange(len(rows), device=DEVICE) // candidates.size, best(blocks, candidates.blocks)
            )
            assert later[token] == rows[best(others.masked_fill(~allowed, -torch.inf), k)].tolist()
    assert not any(later[tokens - padding :])
