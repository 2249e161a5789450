"""The start-up trial of the one-shot all-reduce: two processes over Gloo, with the kernel in the interpreter."""

import itertools
import logging
from types import SimpleNamespace

import pytest
import torch

from latentserve.parallel import distributed, symmetric
from tests.support.kernels import ON_GPU
from tests.support.symmetric import gloo_group, in_forks, ordered_sum

pytestmark = pytest.mark.skipif(ON_GPU, reason="needs the interpreter")


class Memory:
    """In place of `SymmetricMemory`. The fault strikes rank 1 only."""

    def __init__(self, buffers, rank, fault):
        self.buffers, self.rank, self.fault = buffers, rank, fault if rank else None

    def allocate(self, size):
        if self.fault == "allocation":
            raise RuntimeError("the driver is too old\nand a backtrace")
        return self.buffers[self.rank][:size].fill_(255)

    def share(self, buffer):
        if self.fault == "rendezvous":
            raise RuntimeError("no peer access.")
        addresses = [each.data_ptr() for each in self.buffers]
        return [addresses[2], addresses[1]] if self.fault == "lost writes" else addresses[:2]


@pytest.fixture
def trial(monkeypatch, tmp_path, caplog):
    """Runs the trial on two ranks, and then `check(group, log)` on each. `wins` says where Gloo is the slower."""
    from latentserve.ops.all_reduce import kernels

    settings = {"DTYPE": torch.float32, "INBOX_ELEMENTS": 4096, "SMALLEST": 512, "TIMED_CALLS": 1, "REPEATS": 1}
    for name, value in (settings | {"CHECKED_CALLS": 1}).items():
        monkeypatch.setattr(symmetric, name, value)
    buffers = [torch.zeros(kernels.buffer_bytes(2, 2048, torch.float32), dtype=torch.uint8) for _ in range(3)]
    buffers = [buffer.share_memory_() for buffer in buffers]

    def run(check, fault=None, wins=lambda rank, size: True):
        def task(rank):
            group, gather = gloo_group(rank, 2, tmp_path / "store")
            clock, plain = itertools.count(), group.all_reduce_add

            def timed(x, residual):
                if wins(rank, x.numel()):
                    next(clock)
                return plain(x, residual)

            group.all_reduce_add, symmetric.time = timed, SimpleNamespace(perf_counter=lambda: next(clock))
            distributed.SymmetricMemory = lambda *_: Memory(buffers, rank, fault)
            if fault == "lost writes":
                kernels.SOME_SECONDS = 50
            if fault == "sums" and rank:
                call = kernels.OneShot.__call__
                kernels.OneShot.__call__ = lambda self, x, residual=None: call(self, x)
            symmetric.log.addHandler(caplog.handler)
            symmetric.log.setLevel(logging.WARNING)
            group.try_symmetric_memory(gather, can_capture=False, on_one_machine=True)
            del group.all_reduce_add
            check(group, caplog.text)

        in_forks(2, task)

    return run


def assert_sums(group):
    torch.manual_seed(0)
    for rows, columns in [(1, 512), (2, 512), (3, 512), (9, 512), (3, 7)]:
        parts, residual = torch.randn(2, rows, columns), torch.randn(rows, columns)
        assert torch.equal(group.all_reduce(parts[group.rank].clone()), ordered_sum(parts))
        assert torch.equal(group.all_reduce_add(parts[group.rank].clone(), residual), ordered_sum(parts, residual))


@pytest.mark.parametrize(
    ("wins", "elements"),
    [(lambda rank, size: True, 2048), (lambda rank, size: rank and size < 2048, 1024), (lambda _, n: n != 1024, 512)],
    ids=["always", "on the slowest rank", "not throughout"],
)
def test_it_takes_the_sizes_up_to_its_first_loss(trial, wins, elements):
    def check(group, log):
        assert group.symmetric_bytes == 4 * elements and not log
        before = group._one_shot._calls[0].item()
        assert_sums(group)
        assert group._one_shot._calls[0] - before == 2 * min(3, elements // 512)

    trial(check, wins=wins)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("allocation", "on rank 1, the driver is too old.\n"),
        ("rendezvous", "on rank 1, no peer access.\n"),
        ("lost writes", "on rank 0, a peer's writes did not arrive in time."),
        ("sums", "on rank 1, its sums are wrong."),
        ("slow", "us, against"),
    ],
)
def test_every_rank_drops_it_for_the_same_reason(trial, fault, reason):
    def check(group, log):
        assert group.symmetric_bytes == 0 and group._one_shot is None
        assert "will not use symmetric memory" in log and reason in log
        assert_sums(group)

    trial(check, fault, wins=lambda rank, size: fault != "slow")


def test_it_is_not_tried_where_cards_cannot_reach_each_other(monkeypatch):
    with pytest.raises(RuntimeError, match="several machines"):
        symmetric.SymmetricMemory(None, on_one_machine=False).allocate(16)
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with pytest.raises(RuntimeError, match="NCCL_P2P_DISABLE"):
        symmetric.SymmetricMemory(None, on_one_machine=True).allocate(16)
