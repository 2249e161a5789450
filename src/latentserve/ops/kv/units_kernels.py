"""One launch, however many tensors a unit is spread over."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.kv.units import Units
from latentserve.ops.runtime.launch import launch

_BLOCK, _SPLITS = 2048, 4


@triton.jit
def _move_units(
    table: tl.tensor, ids: tl.tensor, rows: tl.tensor, row_stride: int, PACK: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    entry = table + 3 * tl.program_id(1)
    width = tl.load(entry + 1)
    unit = tl.load(entry).to(tl.pointer_type(rows.dtype.element_ty)) + tl.load(ids + tl.program_id(0)) * width
    row = rows + tl.program_id(0).to(tl.int64) * row_stride + tl.load(entry + 2)
    for start in range(tl.program_id(2) * BLOCK, width.to(tl.int32), tl.num_programs(2) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        inside = offsets < width
        if PACK:
            tl.store(row + offsets, tl.load(unit + offsets, inside), inside)
        else:
            tl.store(unit + offsets, tl.load(row + offsets, inside), inside)


def move_units(units: Units, ids: Tensor, rows: Tensor, pack: bool) -> None:
    words, grid = rows.view(units.word), (len(ids), len(units.tensors), _SPLITS)
    launch(_move_units, grid, units.table, ids, words, words.stride(0), PACK=pack, BLOCK=_BLOCK)
