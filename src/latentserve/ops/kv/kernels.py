"""Reading, writing and moving rows of the KV cache. FP8 travels as bytes, since sm_80 has no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.kv.units import Units
from latentserve.ops.quant.e4m3 import narrow, row_range, widen
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.policy import target_is_at_least


def as_bytes(values: Tensor) -> Tensor:
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values


@triton.jit
def load_unscaled(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cached values before their scales, which is exact in any 16-bit type. Masked ones are zero."""
    stored = tl.load(pointers, mask, other=0)
    if target_is_at_least(8, 9):
        if stored.dtype == tl.uint8:
            stored = stored.to(tl.float8e4nv, bitcast=True)
    return widen(stored, DTYPE)


@triton.jit
def store_parts(
    x: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    fixed_scales: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    column: tl.tensor,
    ROW_WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write x, [parts, BLOCK] float32 and zero past `WIDTH`, into one row. `real`, `part`, `column`: [parts, 1]."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if scales is not None:
        LARGEST: tl.constexpr = 448.0 if values.dtype.element_ty == tl.uint8 else 127.0
        if fixed_scales is None:
            scale = row_range(x) / LARGEST
        else:
            scale = tl.load(fixed_scales + part, real, other=1.0) + 0 * row_range(x)  # which keeps a NaN
        tl.store(scales + row * PARTS + part, scale, real)
        x = tl.minimum(tl.maximum(x / scale, -LARGEST), LARGEST)
        if values.dtype.element_ty == tl.uint8:
            x = narrow(x, tl.uint8)
        else:
            x = tl.floor(x + 0.5).to(tl.int8)
    tl.store(values + row * ROW_WIDTH + column + columns, x, real & (columns < WIDTH))


@triton.jit(do_not_specialize=["source", "target"])
def _copy_unit(table: tl.tensor, words: tl.tensor, source: int, target: int, BLOCK: tl.constexpr) -> None:
    """`words` only gives the type."""
    entry = table + 3 * tl.program_id(0)
    tensor, width = tl.load(entry).to(tl.pointer_type(words.dtype.element_ty)), tl.load(entry + 1)
    for start in range(tl.program_id(1) * BLOCK, width.to(tl.int32), tl.num_programs(1) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        inside = offsets < width
        tl.store(tensor + target * width + offsets, tl.load(tensor + source * width + offsets, inside), inside)


def copy_unit(units: Units, source: int, target: int) -> None:
    """One launch: a turn's first token would wait for the host to slice each tensor."""
    words = units.tensors[0].view(units.word)
    launch(_copy_unit, (len(units.tensors), 16), units.table, words, source, target, BLOCK=2048)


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
    """One launch, however many tensors a unit is spread over. Four programs share each part."""
    words, grid = rows.view(units.word), (len(ids), len(units.tensors), 4)
    launch(_move_units, grid, units.table, ids, words, words.stride(0), PACK=pack, BLOCK=2048)
