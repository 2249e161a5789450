import pytest
import torch

from latentserve.ops.kv.units import Units, copy_unit, move_units
from latentserve.ops.sampling.acceptance import Frontier, accept, resume
from tests.support.kernels import DEVICE
from tests.support.offline import assert_compiles, every_card

both = pytest.mark.parametrize("version", ["reference", "kernel"])


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@both
@pytest.mark.parametrize("lookahead", [0, 1])
def test_resume(version, lookahead):
    frontier = Frontier(ints([[10, 11, 12], [20, 21, 22], [30, 31, 32], [40, 41, 42]]), ints([100, 200, 300, 400]))
    token_ids, positions = ints([-1, -2, -3, 5, 6, -1, 7, -3, 0]), ints([303, 304, 305, 8, 9, 101, 102, 409, 0])
    spans = ints([[2, 303, 3, 0], [1, 8, 2, 3], [0, 101, 2, 5], [3, 409, 1, 7], [0, 0, 0, 0]])
    getattr(resume, version)(token_ids, positions, spans, frontier, lookahead)
    a, b, c = 300 - lookahead, 100 - lookahead, 402 - lookahead
    assert token_ids.tolist() == [30, 31, 32, 5, 6, 10, 7, 42, 0]
    assert positions.tolist() == [a, a + 1, a + 2, 8, 9, b, b + 1, c, 0]
    assert spans[:, 1].tolist() == [a, 8, b, c, 0]


@both
@pytest.mark.parametrize(("drafts", "accepted"), [(0, 0), (1, 0), (1, 1), (4, 2), (15, 0), (15, 14), (15, 15)])
def test_accept(version, drafts, accepted):
    """Every draft is 3; the drawn token after the accepted ones is 4, and any later ones match again."""
    drawn = ints([6, *[3] * accepted, 4, *[3] * (drafts - accepted)])
    token_ids = ints([1, 1, 2, *[3] * drafts, 4])  # the last belongs to another sequence
    positions = ints([7, 8, *range(50, 52 + drafts)])
    frontier, counts = Frontier(ints([[0, 0]] * 3), ints([0] * 3)), ints([[0] * 8] * 3)
    runs = ints([[0, 0, 1, 1], [2, 1, 1 + drafts, 2]])
    assert getattr(accept, version)(drawn, token_ids, positions, runs, frontier, counts).tolist() == [1, 2 + accepted]
    assert frontier.tokens.tolist() == [[6, 0], [0, 0], [4, 0]] and frontier.positions.tolist() == [9, 0, 51 + accepted]
    assert counts.tolist() == [[0, 0, 0, 0, 0, 0, 1, 0], [0] * 8, [0, 0, 0, accepted, 1, 0, 0, 0]]


@both
@pytest.mark.parametrize("widths", [(8, 80000, 64), (4, 36), (3, 10)])
def test_move_units(version, widths):
    tensors = [torch.randint(256, (5, width), dtype=torch.uint8, device=DEVICE) for width in widths]
    before, units = torch.cat(tensors, 1), Units.of(tensors)
    rows = before.new_empty(2, sum(widths))
    getattr(move_units, version)(units, ints([4, 1]), rows, True)
    assert torch.equal(rows, before[[4, 1]])
    getattr(move_units, version)(units, ints([0, 3]), rows, False)
    assert torch.equal(torch.cat(tensors, 1), before[[4, 1, 2, 1, 4]])


@both
@pytest.mark.parametrize("widths", [(8, 300000, 64), (4, 36), (3, 10)])
def test_copy_unit(version, widths):
    tensors = [torch.randint(256, (5, width), dtype=torch.uint8, device=DEVICE) for width in widths]
    before, units = torch.cat(tensors, 1), Units.of(tensors)
    for source, target in [(1, 4), (0, 1), (2, 2)]:
        getattr(copy_unit, version)(units, source, target)
    assert torch.equal(torch.cat(tensors, 1), before[[0, 0, 2, 3, 1]])


@pytest.mark.gpu
def test_units_past_two_gibibytes():
    tensor = torch.empty(2**11 + 2, 2**20 + 1, dtype=torch.uint8, device=DEVICE)
    rows = torch.randint(256, (1, 2**20 + 1), dtype=torch.uint8, device=DEVICE)
    move_units.kernel(Units.of([tensor]), ints([2**11 + 1]), rows, False)
    assert torch.equal(tensor[-1:], rows)
    copy_unit.kernel(Units.of([tensor]), 2**11 + 1, 2**11)
    assert torch.equal(tensor[-2], rows[0])


def launch_all():
    column, table = torch.empty(4, dtype=torch.int32), torch.empty(4, 4, dtype=torch.int32)
    resume(column, column, table, Frontier(table, column), 0)
    accept(column, column, column, table, Frontier(table, column), table)
    rows = torch.empty(4, 64, dtype=torch.uint8)
    for pack in (False, True):
        move_units(Units.of([rows]), column, rows, pack)
    copy_unit(Units.of([rows]), 0, 1)


@every_card
def test_kernels_compile(capability):
    assert_compiles(launch_all, capability)
