"""What the quantised formats' tile loaders are made of. `weights.load_plain` describes a tile loader."""

import triton
import triton.language as tl

from latentserve.ops.quant.e4m3 import widen


@triton.jit
def load_run(starts: tl.tensor, first: tl.tensor, LENGTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`COUNT` elements from `first` on, a multiple of it, of rows that begin at `starts`. Zeros follow a row's end."""
    index = first + tl.arange(0, COUNT)[None, :]
    if LENGTH % COUNT == 0:
        run = tl.load(starts[:, None] + index)
    else:
        run = tl.load(starts[:, None] + index, index < LENGTH, other=0.0)
    return run


@triton.jit
def load_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile's scales as they are stored: [rows, the tile's column groups]."""
    GROUP: tl.constexpr = SCALE_BLOCK[1]
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    scales += rows // SCALE_BLOCK[0] * GROUPS
    if GROUPS == 1:
        found = tl.load(scales[:, None])
    else:
        found = load_run(scales, start // GROUP, GROUPS, (BLOCK + GROUP - 1) // GROUP)
    return found


@triton.jit
def scale_groups(tile: tl.tensor, scales: tl.tensor) -> tl.tensor:
    groups = tl.reshape(tile, (tile.shape[0], scales.shape[1], tile.shape[1] // scales.shape[1]))
    return tl.reshape(groups * scales.to(tile.dtype)[:, :, None], tile.shape)


@triton.jit
def load_bytes(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The tile loader of the eight-bit formats."""
    tile = widen(load_run(values + rows * COLUMNS, start, COLUMNS, BLOCK), tl.float32)
    return scale_groups(tile, load_scales(scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK))


@triton.jit
def nibble_planes(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return words & 15, (words >> 4) & 15, (words >> 8) & 15, (words >> 12) & 15


@triton.jit
def join_planes(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """From each word's four values to a tile, undoing `checkpoint.nibbles`' order. No value leaves its thread."""
    ROWS: tl.constexpr = first.shape[0]
    WORDS: tl.constexpr = first.shape[1]
    joined = tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (ROWS, WORDS // 8, 8, 4))
    return tl.reshape(tl.permute(joined, (0, 1, 3, 2)), (ROWS, WORDS * 4))
