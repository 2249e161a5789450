"""Tile sizes for quantised weights, tuned offline on an H100 like those in `tiles`."""

from typing import NamedTuple

from latentserve.ops.kernels import tiles
from latentserve.ops.kernels.tiles import ANY, Table, Tile, VectorTile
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


VECTOR = VectorTiles(
    wide=VectorTile(8, 2048, 4),
    narrow=VectorTile(4, 512, 1),
    expert_up=VectorTile(8, 2048, 4),
    expert_down=VectorTile(4, 2048, 4, prefetch=2),
)

# Both operands in eight bits. With 256 rows, the experts' first product also rounds its output for the second.
ROUNDED = MatrixTiles(
    dense_few_rows=[
        (128, Tile(16, 64, 256, 4, 5, True)),
        (512, Tile(64, 64, 128, 4, 4)),
        (ANY, Tile(128, 128, 128, 8, 4)),
    ],
    dense=[(32, Tile(16, 64, 256, 4, 5, True)), (128, Tile(64, 64, 128, 4, 4)), (ANY, Tile(128, 128, 128, 8, 4))],
    expert_up=[(8, Tile(16, 64, 128, 4, 4, True)), (64, Tile(64, 128, 128, 4, 3)), (ANY, Tile(128, 128, 128, 8, 4))],
    expert_down=[(8, Tile(16, 64, 128, 4, 4, True)), (64, Tile(64, 128, 128, 4, 3)), (ANY, Tile(128, 128, 128, 8, 4))],
)

# Weights expanded in registers, from where Hopper's products take only their left operand.
_EXPANDED_EXPERTS = [(8, Tile(16, 128, 128, 4, 4, True)), (64, Tile(64, 128, 128, 4, 3, True))]
_EXPANDED_EXPERTS += [(ANY, Tile(128, 128, 64, 8, 4, True))]
EXPANDED = MatrixTiles(
    dense_few_rows=[(128, Tile(16, 32, 256, 4, 4)), (ANY, Tile(128, 128, 64, 8, 4, True))],
    dense=[
        (16, Tile(16, 64, 256, 4, 4, True)),
        (64, Tile(64, 64, 128, 4, 4, True)),
        (ANY, Tile(128, 128, 64, 8, 4, True)),
    ],
    expert_up=list(_EXPANDED_EXPERTS),
    expert_down=list(_EXPANDED_EXPERTS),
)


def matrix_tiles(weight: Weight, rounded: bool) -> MatrixTiles:
    if isinstance(weight, Quantised):
        return ROUNDED if rounded else EXPANDED
    return MatrixTiles(tiles.DENSE_FEW_ROWS, tiles.DENSE, tiles.EXPERT_UP, tiles.EXPERT_DOWN)
