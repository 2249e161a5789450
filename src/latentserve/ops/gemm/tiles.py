"""The GEMMs' tile sizes for each kind of weight, tuned offline on an H100 and an H200.

Other GPUs take the same, cut down to their shared memory. M counts tokens, N the weight's rows and K its columns.
"""

from typing import NamedTuple, TypeVar

import torch

from latentserve.ops.weight import Quantised, Weight

T = TypeVar("T")
Table = list[tuple[float, T]]  # (limit, choice): the first entry whose limit is not exceeded applies
ANY = float("inf")

MATVEC_TOKENS = 2  # up to here a GEMM is a stream of weights with no use for tensor cores
# With more tokens, cuBLAS takes the dense GEMMs that it can: unquantised, those with float32 results, and FP8.
OWN_TOKENS, OWN_FLOAT32_TOKENS, OWN_FP8_TOKENS = 16, 512, 512
FEW_ROWS = 4096  # a weight with no more cannot fill the GPU with large tiles


class VectorTile(NamedTuple):
    n: int
    k: int
    warps: int
    prefetch: int = 1  # how many of a program's experts (or whether its one matrix) to fetch ahead into L2


class Tile(NamedTuple):
    m: int
    n: int  # gate and up together
    k: int
    warps: int
    stages: int
    swap: bool = False  # make the weight the left operand, so that few tokens can still use wgmma


class VectorTiles(NamedTuple):
    wide: Table[VectorTile]  # by the weight's rows
    narrow: VectorTile  # for 1024 columns or fewer
    expert_up: VectorTile
    expert_down: VectorTile


class MatrixTiles(NamedTuple):
    dense_few_rows: Table[Tile]  # by the number of tokens
    dense: Table[Tile]
    expert_up: Table[Tile]  # by the mean number of tokens that an expert gets
    expert_down: Table[Tile]


PLAIN_VECTORS = VectorTiles(
    wide=[(512, VectorTile(1, 2048, 8)), (ANY, VectorTile(8, 2048, 4))],
    narrow=VectorTile(4, 512, 2),
    expert_up=VectorTile(4, 2048, 4),
    expert_down=VectorTile(2, 2048, 4, prefetch=2),
)
QUANTISED_VECTORS = VectorTiles(
    wide=[(ANY, VectorTile(8, 2048, 4))],
    narrow=VectorTile(4, 512, 1),
    expert_up=VectorTile(4, 512, 1),
    expert_down=VectorTile(2, 2048, 2, prefetch=2),
)

PLAIN = MatrixTiles(
    dense_few_rows=[(256, Tile(16, 64, 256, 4, 4, swap=True)), (ANY, Tile(64, 64, 64, 4, 4))],
    dense=[(16, Tile(16, 64, 128, 4, 4)), (64, Tile(64, 64, 128, 4, 4)), (ANY, Tile(128, 256, 64, 8, 3))],
    expert_up=[(8, Tile(16, 64, 128, 4, 5, True)), (64, Tile(64, 128, 64, 4, 4)), (ANY, Tile(128, 256, 64, 8, 4))],
    expert_down=[(8, Tile(16, 64, 64, 4, 5, True)), (64, Tile(64, 128, 64, 4, 3)), (ANY, Tile(128, 256, 64, 8, 3))],
)

# With 256 rows, the experts' first GEMM also quantises its output for the second.
_FEW_TOKENS, _LARGE = (8, Tile(16, 64, 128, 4, 4, swap=True)), (ANY, Tile(128, 128, 128, 8, 4))
FLOAT8 = MatrixTiles(
    dense_few_rows=[(64, Tile(16, 64, 256, 4, 5, swap=True)), (512, Tile(64, 64, 256, 4, 4)), _LARGE],
    dense=[(16, Tile(16, 64, 512, 4, 4, swap=True)), (128, Tile(64, 64, 256, 4, 4)), _LARGE],
    expert_up=[_FEW_TOKENS, (ANY, Tile(64, 256, 128, 8, 4))],
    expert_down=[_FEW_TOKENS, (ANY, Tile(64, 128, 128, 4, 3))],
)

# With no second accumulator to keep, tiles can be twice as large.
_INT8_EXPERTS: Table[Tile] = [_FEW_TOKENS, (64, Tile(64, 128, 128, 4, 3)), (ANY, Tile(128, 256, 128, 8, 4))]
INT8 = FLOAT8._replace(expert_up=_INT8_EXPERTS, expert_down=_INT8_EXPERTS)

# The weight is dequantised in registers, from where wgmma takes only its left operand.
_SHORT, _MIDDLE, _LONG = Tile(16, 64, 256, 4, 4, True), Tile(64, 64, 128, 4, 4, True), Tile(128, 128, 64, 8, 4, True)
WEIGHT_ONLY = MatrixTiles(
    dense_few_rows=[(128, _SHORT), (512, _MIDDLE), (ANY, _LONG)],
    dense=[(16, _SHORT), (128, _MIDDLE), (ANY, _LONG)],
    expert_up=[(8, _SHORT), (64, _MIDDLE), (ANY, _LONG)],
    expert_down=[(8, _SHORT), (64, _MIDDLE), (ANY, _LONG)],
)


def pick(table: Table[T], amount: float) -> T:
    return next(choice for limit, choice in table if amount <= limit)


def takes_vectors(weight: Weight, tokens: int) -> bool:
    """Whether `matvec` is the faster. Four-bit weights bring more values a second than it can multiply."""
    return tokens <= MATVEC_TOKENS and weight.values.shape[1] == weight.columns


def vector_tiles(weight: Weight) -> VectorTiles:
    return QUANTISED_VECTORS if isinstance(weight, Quantised) else PLAIN_VECTORS


def matrix_tiles(weight: Weight, quantised_input: bool) -> MatrixTiles:
    if quantised_input:
        return INT8 if weight.values.dtype == torch.int8 else FLOAT8
    return WEIGHT_ONLY if isinstance(weight, Quantised) else PLAIN
