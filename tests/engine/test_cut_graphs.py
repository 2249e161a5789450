"""Decode graphs that a layer cuts, on stand-ins that need no GPU."""

from types import SimpleNamespace

import torch

from latentserve.runner.graphs import Pieces
from tests.support.batches import make_batch


def test_host_work_runs_between_the_pieces_of_every_replay_and_never_in_the_capture():
    batch, log, rows = make_batch([(5, 1)], "cpu"), [], torch.zeros(1, 2)
    names = iter("abc")

    def begin():
        log.append(f"begin {(name := next(names))}")
        return SimpleNamespace(capture_end=lambda: log.append(f"end {name}"), replay=lambda: log.append(name))

    def work(seen, given):
        assert seen.positions is batch.positions and given is rows
        log.append("host")

    def forward():
        batch.on_host(work, rows)
        batch.by_span(lambda _: log.append("captured"))
        batch.on_host(work, rows)
        return rows

    pieces = Pieces()
    assert pieces.capture(begin, forward) is rows
    assert log == ["begin a", "end a", "begin b", "captured", "end b", "begin c", "end c"]
    log.clear()
    pieces.replay()
    pieces.replay()
    batch.on_host(work, rows)
    assert log == ["a", "host", "b", "host", "c"] * 2 + ["host"]
