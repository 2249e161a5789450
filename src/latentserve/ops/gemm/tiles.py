"""Tile sizes, tuned offline on an H100 and an H200. Other cards take the same, cut down to their shared memory."""

from typing import NamedTuple, TypeVar

from latentserve.ops.runtime.policy import policy

T = TypeVar("T")
Table = list[tuple[float, T]]  # (limit, choice): the first entry whose limit is not exceeded applies
ANY = float("inf")


class VectorTile(NamedTuple):
    rows: int  # of the weight
    depth: int  # columns at a time
    warps: int
    prefetch: int = 1  # how many of a program's experts (or whether its one matrix) to fetch ahead into L2


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the weight, gate and up together
    depth: int
    warps: int
    stages: int
    swap: bool = False  # make the weight the left operand, so that few tokens can still use Hopper's wide products


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs: int = 1  # absorbed form: how many should share a multiprocessor
    take_turns: bool = False  # Hopper's expanded form: one warp group multiplies while the other exponentiates


class MergeTile(NamedTuple):
    pieces: int
    columns: int
    warps: int
    eager: bool = False  # let the next kernels start at once, although the merge's loads then queue behind theirs


VECTOR_TOKENS = 2  # up to here a product is a stream of weights with no use for tensor cores
OWN_MATMUL_TOKENS = 16  # beyond, cuBLAS takes the unquantised dense products

# By the number of weight rows.
VECTOR: Table[VectorTile] = [(512, VectorTile(1, 2048, 8)), (ANY, VectorTile(8, 2048, 4))]
VECTOR_NARROW = VectorTile(4, 512, 2)  # for 1024 columns or fewer
EXPERT_UP_VECTOR = VectorTile(4, 2048, 4)
EXPERT_DOWN_VECTOR = VectorTile(2, 2048, 4, prefetch=2)

# By the number of tokens. The first table is for weights with too few rows to fill the card with larger tiles.
DENSE_FEW_ROWS: Table[Tile] = [(256, Tile(16, 64, 256, 4, 4, swap=True)), (ANY, Tile(64, 64, 64, 4, 4))]
DENSE: Table[Tile] = [(16, Tile(16, 64, 128, 4, 4)), (64, Tile(64, 64, 128, 4, 4)), (ANY, Tile(128, 256, 64, 8, 3))]
FEW_ROWS = 4096

# By the mean number of tokens that an expert gets.
EXPERT_UP: Table[Tile] = [
    (8, Tile(16, 64, 128, 4, 5, swap=True)),
    (64, Tile(64, 128, 64, 4, 4)),
    (ANY, Tile(128, 256, 64, 8, 4)),
]
EXPERT_DOWN: Table[Tile] = [
    (8, Tile(16, 64, 64, 4, 5, swap=True)),
    (64, Tile(64, 128, 64, 4, 3)),
    (ANY, Tile(128, 256, 64, 8, 3)),
]

# By the number of heads.
ABSORBED: Table[AttentionTile] = [
    (16, AttentionTile(16, 64, 8, 5)),
    (32, AttentionTile(32, 64, 8, 5)),
    (ANY, AttentionTile(64, 64, 8, 3)),
]
# By the number of tokens.
MERGE: Table[MergeTile] = [
    (2, MergeTile(128, 64, 4, eager=True)),
    (32, MergeTile(32, 128, 2)),
    (ANY, MergeTile(4, 512, 2)),
]
EXPANDED = AttentionTile(64, 32, 4, 2)
# By the width of a value.
EXPANDED_HOPPER: Table[AttentionTile] = [
    (128, AttentionTile(128, 128, 4, 2, take_turns=True)),
    (ANY, AttentionTile(128, 64, 4, 2)),
]


def hopper_decode_takes(heads: int, latent_dim: int, rope_dim: int) -> bool:
    """The shapes that `hopper_loop` is written for."""
    return heads % 64 == 0 and latent_dim == 512 and rope_dim in (0, 64)


def pick(table: Table[T], amount: float) -> T:
    return next(choice for limit, choice in table if amount <= limit)


def fit(tile: Tile, element_bytes: int) -> Tile:
    """The tile, with as many stages and columns as the card's shared memory holds."""
    while (tile.tokens + tile.rows) * tile.depth * element_bytes * tile.stages > policy().shared_memory:
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 3 else tile._replace(depth=tile.depth // 2)
    return tile
