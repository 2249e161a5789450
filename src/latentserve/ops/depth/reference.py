"""Attention over depth: a sublayer's input is a softmax-weighted mean of the token's earlier items.

An item scores `projection . norm(item)`. The mean is of the items as they are, without that norm.
"""

from typing import NamedTuple

from torch import Tensor

from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.runtime.dispatch import operation


class DepthQuery(NamedTuple):
    projection: Tensor  # [hidden]
    norm: Norm


class DepthConnection(NamedTuple):
    query: DepthQuery
    norm: Norm  # of the block's input
    opens: bool  # the block's output starts a new item, and is otherwise added to the last


@operation(kernel="latentserve.ops.depth.kernels:attend_over_depth")
def attend_over_depth(
    items: Tensor, query: DepthQuery, *, update: Tensor | None = None, norm: Norm | None = None
) -> Tensor:
    """norm(the weighted mean), [tokens, hidden], for items of [tokens, any number * hidden], contiguous.

    `update`, [tokens, hidden], is first added to the last item, in place. With one, the kernel reads the other items
    ahead of its predecessors' end, so they must not have been written since a call without one.
    """
    items = items.unflatten(1, (-1, len(query.projection)))
    if update is not None:
        items[:, -1] += update
    exact = items.float()
    weights = (rms_norm.reference(exact, query.norm) @ query.projection.float()).softmax(1)
    mean = (weights[:, None] @ exact)[:, 0]
    return (mean if norm is None else rms_norm.reference(mean, norm)).to(items.dtype)
