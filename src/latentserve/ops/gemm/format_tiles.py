"""Tile sizes for quantised weights, tuned offline on an H100 like those in `tiles`."""

from typing import NamedTuple

import torch

from latentserve.ops.gemm import tiles
from latentserve.ops.gemm.tiles import ANY, Table, Tile, VectorTile
from latentserve.ops.weight import Quantised, Weight


class VectorTiles(NamedTuple):
    wide: VectorTile
    narrow: VectorTile  # for 1024 columns or fewer
    expert_up: VectorTile
    expert_down: VectorTile


class MatrixTiles(NamedTuple):
    """The tables are read like those of the same names in `tiles`."""

    dense_few_rows: Table[Tile]
    dense: Table[Tile]
    expert_up: Table[Tile]
    expert_down: Table[Tile]


OWN_MATMUL_TOKENS = 512  # beyond, cuBLAS takes the dense FP8 products that it can

VECTOR = VectorTiles(
    wide=VectorTile(8, 2048, 4),
    narrow=VectorTile(4, 512, 1),
    expert_up=VectorTile(4, 512, 1),
    expert_down=VectorTile(2, 2048, 2, prefetch=2),
)

# With 256 rows, the experts' first product also rounds its output for the second.
_FEW_TOKENS = (8, Tile(16, 64, 128, 4, 4, swap=True))
FLOAT8 = MatrixTiles(
    dense_few_rows=[
        (64, Tile(16, 64, 256, 4, 5, swap=True)),
        (512, Tile(64, 64, 256, 4, 4)),
        (ANY, Tile(128, 128, 128, 8, 4)),
    ],
    dense=[(16, Tile(16, 64, 512, 4, 4, swap=True)), (128, Tile(64, 64, 256, 4, 4)), (ANY, Tile(128, 128, 128, 8, 4))],
    expert_up=[_FEW_TOKENS, (ANY, Tile(64, 256, 128, 8, 4))],
    expert_down=[_FEW_TOKENS, (ANY, Tile(64, 128, 128, 4, 3))],
)

# With no second sum to keep, tiles can be twice as large.
_INT8_EXPERTS: Table[Tile] = [_FEW_TOKENS, (64, Tile(64, 128, 128, 4, 3)), (ANY, Tile(128, 256, 128, 8, 4))]
INT8 = FLOAT8._replace(expert_up=_INT8_EXPERTS, expert_down=_INT8_EXPERTS)

# Weights expanded in registers, from where Hopper's products take only their left operand.
_SHORT, _MIDDLE, _LONG = Tile(16, 64, 256, 4, 4, True), Tile(64, 64, 128, 4, 4, True), Tile(128, 128, 64, 8, 4, True)
EXPANDED = MatrixTiles(
    dense_few_rows=[(128, _SHORT), (512, _MIDDLE), (ANY, _LONG)],
    dense=[(16, _SHORT), (128, _MIDDLE), (ANY, _LONG)],
    expert_up=[(8, _SHORT), (64, _MIDDLE), (ANY, _LONG)],
    expert_down=[(8, _SHORT), (64, _MIDDLE), (ANY, _LONG)],
)


def takes_vectors(weight: Weight, tokens: int) -> bool:
    """Whether `matvec` is the faster. Four-bit weights bring more values a second than it can multiply."""
    return tokens <= tiles.VECTOR_TOKENS and weight.values.shape[1] == weight.columns


def matrix_tiles(weight: Weight, rounded: bool) -> MatrixTiles:
    if rounded:
        return INT8 if weight.values.dtype == torch.int8 else FLOAT8
    if isinstance(weight, Quantised):
        return EXPANDED
    return MatrixTiles(tiles.DENSE_FEW_ROWS, tiles.DENSE, tiles.EXPERT_UP, tiles.EXPERT_DOWN)
