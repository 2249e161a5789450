"""MLA's tile sizes, tuned offline on an H100 and an H200, and the shapes that the Hopper kernels are written for."""

from typing import NamedTuple

from torch import Tensor

from latentserve.ops.gemm.tiles import ANY, Table


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs: int = 1  # decode: how many should share a multiprocessor
    ping_pong: bool = False  # Hopper's prefill: one warp group multiplies while the other exponentiates


class MergeTile(NamedTuple):
    splits: int
    columns: int
    warps: int
    eager: bool = False  # let the next kernels start at once, although the merge's loads then queue behind theirs


DECODE: Table[AttentionTile] = [  # by the number of heads
    (16, AttentionTile(16, 64, 8, 5)),
    (32, AttentionTile(32, 64, 8, 5)),
    (ANY, AttentionTile(64, 64, 8, 3)),
]
DECODE_EIGHT_BIT: Table[AttentionTile] = [
    (16, AttentionTile(16, 64, 8, 5)),
    (32, AttentionTile(32, 64, 8, 3)),
    (ANY, AttentionTile(64, 64, 8, 2)),
]
MERGE: Table[MergeTile] = [  # by the number of tokens
    (2, MergeTile(128, 16, 1, eager=True)),
    (32, MergeTile(16, 128, 1, eager=True)),
    (ANY, MergeTile(4, 512, 2)),
]
PREFILL = AttentionTile(64, 32, 4, 2)
PREFILL_HOPPER: Table[AttentionTile] = [  # by the values' head_dim
    (128, AttentionTile(128, 128, 4, 2, ping_pong=True)),
    (ANY, AttentionTile(128, 64, 4, 2)),
]


def hopper_decode_takes(heads: int, latent_dim: int, rope_dim: int) -> bool:
    return heads % 64 == 0 and latent_dim == 512 and rope_dim in (0, 64)


def hopper_prefill_takes(q: Tensor, rope_dim: int, v_dim: int) -> bool:
    known = rope_dim in (0, 64) and (q.shape[2], v_dim) in ((192, 128), (256, 256))
    return known and q.stride(1) == q.shape[2] and q.stride(0) % 8 == 0
