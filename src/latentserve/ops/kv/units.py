"""Copying pages or slots, each spread over many tensors, and packing them into rows of bytes."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import operation


class Units(NamedTuple):
    tensors: list[Tensor]  # each [units, bytes] uint8, contiguous
    word: torch.dtype  # the widest type that divides them all
    table: Tensor  # [tensors, 3] int64: the address; then, in words, the width and the offset in a packed row

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Units":
        words = (torch.int64, torch.int32, torch.int16, torch.uint8)
        word = next(word for word in words if not any(tensor.shape[1] % word.itemsize for tensor in tensors))
        widths = [tensor.shape[1] // word.itemsize for tensor in tensors]
        columns = [tensor.data_ptr() for tensor in tensors], widths, [0, *accumulate(widths[:-1])]
        return cls(tensors, word, torch.tensor(columns, device=tensors[0].device).T.contiguous())


@operation(kernel="latentserve.ops.kv.kernels:copy_unit")
def copy_unit(units: Units, source: int, target: int) -> None:
    for tensor in units.tensors:
        tensor[target] = tensor[source]


@operation(kernel="latentserve.ops.kv.kernels:move_units")
def move_units(units: Units, ids: Tensor, rows: Tensor, pack: bool) -> None:
    """Copy the units `ids` to `rows`, [len(ids), all tensors' bytes] uint8, if `pack`; else from them."""
    for tensor, part in zip(units.tensors, rows.split([tensor.shape[1] for tensor in units.tensors], 1), strict=True):
        if pack:
            part.copy_(tensor[ids])
        else:
            tensor[ids] = part
