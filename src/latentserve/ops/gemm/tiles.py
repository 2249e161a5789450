"""The GEMMs' tile sizes for each kind of weight, tuned offline on an H100 and an H200.

Other GPUs take the same, cut down to their shared memory. M counts tokens, N the weight's rows and K its columns.
"""

from functools import partial
from typing import NamedTuple, TypeVar

import torch

from latentserve.ops.runtime.policy import TRITON
from latentserve.ops.weight import Quantised, Weight

T = TypeVar("T")
Table = list[tuple[float, T]]  # (limit, choice): the first entry whose limit is not exceeded applies
ANY = float("inf")

MATVEC_TOKENS = 2  # up to here a GEMM is a stream of weights with no use for tensor cores
# With more tokens, cuBLAS takes the dense GEMMs that it can: unquantised, those with float32 results, and FP8.
OWN_TOKENS, OWN_FLOAT32_TOKENS, OWN_FP8_TOKENS = 16, 512, 512
OWN_WEIGHT_ONLY_TOKENS = 256  # with more, a dense weight is dequantised once and not for every block of tokens
# Split-K aims at this many programs for each multiprocessor. Its second kernel must save steps along K to pay.
SPLIT_OCCUPANCY, FEWEST_SPLIT_STEPS = 2, 2
FEWEST_SAVED_STEPS: Table[int] = [(48, 6), (ANY, 8)]  # by the programs without it, if their steps are brief
FEW_ROWS = 4096  # a weight with no more cannot fill the GPU with large tiles


class VectorTile(NamedTuple):
    n: int
    k: int
    warps: int
    prefetch: int = 1  # how many of a program's experts (or whether its one matrix) to fetch ahead into L2
    unroll: int = 16  # how many of them it may load at once


class Tile(NamedTuple):
    m: int
    n: int  # gate and up together
    k: int
    warps: int
    stages: int
    swap: bool = False  # make the weight the left operand, so that few tokens can still use wgmma
    run: int = 1  # at most how many tiles along N one program takes in turn: with a short K, one is too little work

    def run_among(self, blocks: int) -> int:
        """The longest run that divides this many tiles along N."""
        return next(each for each in range(self.run, 0, -1) if blocks % each == 0)


class VectorTiles(NamedTuple):
    wide: Table[VectorTile]  # by the weight's rows
    narrow: VectorTile  # for 1024 columns or fewer
    expert_up: Table[VectorTile]  # by the intermediate size
    expert_down: VectorTile


_NEVER: tuple[float, Table[Tile | None]] = (ANY, [(ANY, None)])


class MatrixTiles(NamedTuple):
    dense_few_rows: Table[Tile]  # by the number of tokens
    dense: Table[Tile]
    expert_up: Table[Tile]  # by the mean number of tokens that an expert gets
    expert_down: Table[Table[Tile]]  # by the intermediate size, and then likewise
    short_rows: Table[Table[Tile | None]]  # likewise, for that kernel. With None, `expert_down` applies.


PLAIN_VECTORS = VectorTiles(
    wide=[(512, VectorTile(1, 8192, 16)), (ANY, VectorTile(8, 2048, 4))],
    narrow=VectorTile(8, 512, 1),
    expert_up=[(ANY, VectorTile(4, 2048, 4))],
    # Left to itself, Triton 3.9 loads all experts at once, into so many registers that few programs fit.
    expert_down=VectorTile(2, 2048, 4, prefetch=2, unroll=4 if TRITON >= (3, 9) else 16),
)
QUANTISED_VECTORS = VectorTiles(
    wide=[(2048, VectorTile(2, 2048, 2)), (8192, VectorTile(4, 1024, 2)), (ANY, VectorTile(8, 2048, 4))],
    narrow=VectorTile(4, 512, 1),
    expert_up=[(512, VectorTile(2, 1024, 2)), (ANY, VectorTile(4, 512, 1))],
    expert_down=VectorTile(2, 2048, 2, prefetch=2),
)

_16_TOKENS, _32_TOKENS = (16, Tile(16, 64, 256, 4, 4, True)), (32, Tile(32, 64, 256, 4, 4, True))
PLAIN = MatrixTiles(
    dense_few_rows=[
        _16_TOKENS,
        (32, Tile(32, 64, 128, 4, 5, True)),
        (256, Tile(64, 64, 128, 4, 3)),
        (ANY, Tile(64, 64, 64, 4, 4)),
    ],
    dense=[(16, Tile(16, 64, 128, 4, 5, True)), (64, Tile(64, 64, 128, 4, 4)), (ANY, Tile(128, 256, 64, 8, 3))],
    expert_up=[(8, Tile(16, 64, 128, 4, 5, True)), (64, Tile(64, 128, 64, 4, 4)), (ANY, Tile(128, 256, 64, 8, 4))],
    expert_down=[
        (ANY, [(8, Tile(16, 64, 128, 4, 5, True)), (64, Tile(64, 128, 64, 4, 3)), (ANY, Tile(128, 256, 64, 8, 3))])
    ],
    short_rows=[_NEVER],
)

# With 256 rows, the experts' first GEMM also quantises its output for the second.
_FEW_TOKENS, _LARGE = (8, Tile(16, 64, 128, 4, 4, swap=True)), (ANY, Tile(128, 128, 128, 8, 4))
_FLOAT8_RESIDENT: Table[Tile | None] = [
    (2, None),
    (12, Tile(16, 64, 128, 4, 4, swap=True, run=14)),
    (24, Tile(32, 64, 128, 4, 4, swap=True, run=14)),
    (48, Tile(64, 64, 128, 4, 3, run=28)),
    (ANY, Tile(128, 64, 128, 8, 3, run=56)),
]
FLOAT8 = MatrixTiles(
    dense_few_rows=[(16, Tile(16, 64, 512, 4, 3, True)), (64, _32_TOKENS[1]), (512, Tile(64, 64, 256, 4, 4)), _LARGE],
    dense=[(16, Tile(16, 64, 512, 4, 4, swap=True)), _32_TOKENS, (128, Tile(64, 64, 256, 4, 4)), _LARGE],
    expert_up=[(2, Tile(16, 128, 256, 4, 3, swap=True)), _FEW_TOKENS, (ANY, Tile(64, 256, 128, 8, 4))],
    expert_down=[
        (256, [(12, Tile(16, 128, 256, 4, 3, swap=True, run=4)), (ANY, Tile(64, 128, 256, 4, 2, run=14))]),
        (ANY, [_FEW_TOKENS, (ANY, Tile(64, 128, 128, 4, 3))]),
    ],
    short_rows=[(256, _FLOAT8_RESIDENT), _NEVER],
)

# With no second accumulator to keep, tiles can be twice as large.
_INT8_EXPERTS: Table[Tile] = [_FEW_TOKENS, (64, Tile(64, 128, 128, 4, 3)), (ANY, Tile(128, 256, 128, 8, 4))]
INT8 = FLOAT8._replace(expert_up=_INT8_EXPERTS, expert_down=[(ANY, _INT8_EXPERTS)], short_rows=[_NEVER])

# The weight is dequantised in registers, from where wgmma takes only its left operand. That is done again for each
# block of tokens, and padding is multiplied too, so an expert's tile is best just above its load.
_swapped = partial(Tile, swap=True)
_SHORT, _MIDDLE, _LONG = _16_TOKENS[1], _swapped(64, 64, 128, 4, 4), _swapped(128, 128, 64, 8, 4)
_LONG_ROWS = [
    (0.1, _SHORT),
    (12, _swapped(16, 64, 256, 4, 3)),
    (24, _swapped(32, 64, 256, 4, 3)),
    (256, _swapped(64, 128, 128, 4, 4)),
    (ANY, _LONG),
]
_ROWS_OF_512 = [
    (0.1, _SHORT),
    (12, _swapped(16, 128, 128, 4, 4)),
    (24, _swapped(32, 128, 128, 4, 4)),
    (64, _swapped(64, 128, 64, 4, 4)),
    (ANY, _LONG),
]
_ROWS_OF_256 = [
    (12, _swapped(16, 64, 256, 4, 3, run=8)),
    (24, _swapped(32, 64, 256, 4, 3, run=8)),
    (ANY, _swapped(64, 128, 64, 4, 4, run=4)),
]
_RESIDENT_256: Table[Tile | None] = [
    (0.05, _swapped(16, 64, 256, 4, 3, run=2)),
    (0.1, _swapped(16, 64, 256, 4, 3, run=7)),
    (12, _swapped(16, 64, 256, 4, 3, run=14)),
    (24, _swapped(32, 64, 256, 4, 3, run=14)),
    (96, _swapped(64, 64, 256, 4, 3, run=14)),
    (ANY, _swapped(64, 64, 256, 4, 3, run=56)),
]
_RESIDENT_512: Table[Tile | None] = [
    (0.3, None),
    (12, _swapped(16, 128, 128, 4, 3, run=4)),
    (24, _swapped(32, 64, 128, 4, 3, run=14)),
    (ANY, _swapped(64, 64, 128, 4, 3, run=14)),
]
WEIGHT_ONLY = MatrixTiles(
    dense_few_rows=[_16_TOKENS, (128, _32_TOKENS[1]), (512, _MIDDLE), (ANY, _LONG)],
    dense=[_16_TOKENS, _32_TOKENS, (128, _MIDDLE), (ANY, _LONG)],
    expert_up=[(0.4, _swapped(16, 64, 256, 4, 5)), *_LONG_ROWS[1:]],
    expert_down=[(256, _ROWS_OF_256), (512, _ROWS_OF_512), (ANY, _LONG_ROWS)],
    short_rows=[(256, _RESIDENT_256), (512, _RESIDENT_512), _NEVER],
)

# MXFP4 beside FP8 activations, which only experts have. Their weight is expanded in registers too.
_FLOAT4_LONG_ROWS = [
    (12, _swapped(16, 64, 256, 4, 3)),
    (24, _swapped(32, 64, 256, 4, 3)),
    (96, _swapped(64, 128, 256, 4, 3)),
    (ANY, _swapped(128, 64, 256, 4, 3)),
]
_FLOAT4_SHORT_ROWS = [
    (0.2, _swapped(16, 64, 256, 4, 3)),
    (12, _swapped(16, 128, 128, 4, 4)),
    (24, _swapped(32, 128, 128, 4, 4)),
    (ANY, _swapped(64, 128, 128, 4, 3, run=2)),
]
_FLOAT4_RESIDENT: Table[Tile | None] = [
    (0.2, None),
    (0.4, _swapped(16, 64, 256, 4, 3, run=4)),
    (2, _swapped(16, 64, 256, 4, 3, run=8)),
    (12, _swapped(16, 64, 256, 4, 3, run=16)),
    (24, _swapped(32, 64, 256, 4, 3, run=16)),
    (ANY, _swapped(64, 64, 256, 4, 3, run=32)),
]
FLOAT4 = MatrixTiles(
    dense_few_rows=_FLOAT4_LONG_ROWS,
    dense=_FLOAT4_LONG_ROWS,
    expert_up=[(1, _swapped(16, 64, 512, 4, 3)), *_FLOAT4_LONG_ROWS],
    expert_down=[(512, _FLOAT4_SHORT_ROWS), (ANY, _FLOAT4_LONG_ROWS)],
    short_rows=[(512, _FLOAT4_RESIDENT), _NEVER],
)


def pick(table: Table[T], amount: float) -> T:
    return next(choice for limit, choice in table if amount <= limit)


def takes_vectors(weight: Weight, tokens: int) -> bool:
    """Whether `matvec` is the faster. Four-bit weights bring more values a second than it can multiply."""
    return tokens <= MATVEC_TOKENS and not weight.is_packed


def vector_tiles(weight: Weight) -> VectorTiles:
    return QUANTISED_VECTORS if isinstance(weight, Quantised) else PLAIN_VECTORS


def matrix_tiles(weight: Weight, quantised_input: bool) -> MatrixTiles:
    if quantised_input:
        return FLOAT4 if weight.is_packed else INT8 if weight.values.dtype == torch.int8 else FLOAT8
    return WEIGHT_ONLY if isinstance(weight, Quantised) else PLAIN
