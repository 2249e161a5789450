"""Makes tiny models select in shares, and holds each such selection to that of one rank. It also runs as a rank."""

import sys

import torch

from latentserve.layers import selection_shares
from latentserve.layers.selection_shares import Selector
from latentserve.ops.sparse.candidates import select_and_nominate
from latentserve.ops.sparse.reference import select_rows, visible_entries

CHECKED = "a selection in shares equals the whole one"


def assert_same_lists(found, wanted, counts):
    listed = torch.arange(wanted.shape[1], device=counts.device) < counts[:, None]
    assert torch.equal(found[listed], wanted[listed])


def always_share(patch, checked):
    """`patch` is like `setattr`. `checked` is called with each batch whose selection was exchanged and found right."""
    shared_rows, shared_nominees = Selector.select_rows, Selector.select_and_nominate

    def compare(found, wanted, k):
        assert found.ranges.dtype == wanted.ranges.dtype and torch.equal(found.ranges, wanted.ranges)
        assert_same_lists(found.rows.view(-1, k), wanted.rows.view(-1, k), wanted.ranges[:, 1])

    def rows(self, queries, keys, batch):
        found = shared_rows(self, queries, keys, batch)
        if self._shares(queries, batch, self.k):
            compare(found, select_rows(queries, keys, batch, self.k, self.ratio), self.k)
            checked(batch)
        return found

    def nominees(self, queries, keys, batch, candidates):
        found = shared_nominees(self, queries, keys, batch, candidates)
        if self._shares(queries, batch, self.k + candidates.blocks):
            wanted = select_and_nominate(queries, keys, batch, self.k, self.ratio, candidates)
            compare(found[0], wanted[0], self.k)
            assert_same_lists(
                found[1], wanted[1], -(-visible_entries(batch, slice(None), self.ratio) // candidates.size)
            )
            checked(batch)
        return found

    patch(selection_shares, "GATHER_COST", 0)
    patch(selection_shares, "BYTE_COST", 1)
    patch(Selector, "select_rows", rows)
    patch(Selector, "select_and_nominate", nominees)


if __name__ == "__main__":
    from triton import knobs

    from latentserve.engine.workers import rank

    def refuse(**hook):
        raise AssertionError(f"compiled during a request: {hook['repr']}")

    def plan_shares(*args, real=selection_shares.plan_shares):
        knobs.runtime.jit_post_compile_hook = refuse  # the warm-up plans none, so it is over
        return real(*args)

    always_share(setattr, lambda batch: print(CHECKED, file=sys.stderr, flush=True))
    selection_shares.plan_shares = plan_shares
    rank.main()
