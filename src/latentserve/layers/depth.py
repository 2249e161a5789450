"""Attention over depth, in place of residual connections.

The stream is [tokens, items * hidden]: the embedding, and then the sum of the outputs of each run of sublayers so far.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from latentserve.checkpoint.loader import normal
from latentserve.layers.builder import Block, Builder
from latentserve.ops.depth.reference import DepthQuery, attend_over_depth


def depth_query(builder: Builder, name: str, hidden: int, eps: float) -> DepthQuery:
    projection = builder.tensor(f"{name}_proj.weight", (1, hidden), normal(hidden**-0.5), builder.dtype)
    return DepthQuery(projection[0], builder.norm(f"{name}_norm", hidden, eps))


def run_over_depth(blocks: Sequence[Block], items: Tensor, run: Callable[[Block, Tensor], Tensor]) -> Tensor:
    """The stream after these blocks. `run` gives a block's whole output, which the next one's read adds to its sum."""
    update = None
    for block in blocks:
        assert block.depth is not None
        update = run(block, attend_over_depth(items, block.depth.query, update=update, norm=block.depth.norm))
        if block.depth.opens:
            items, update = torch.cat([items, update], 1), None
    if update is not None:
        items[:, -update.shape[1] :] += update
    return items
