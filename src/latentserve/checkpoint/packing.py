"""How a matrix of codes lies in a stored tensor, whichever way its tool packed and turned it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    name: str  # the tensor is `module`.name
    dtype: str  # as safetensors spells it
    per_element: tuple[int, int] = (1, 1)  # the rows and columns in one element. Rows are packed as eight nibbles.
    transposed: bool = False  # the file has a row for each input
    nibbles: tuple[int, ...] = tuple(range(8))  # which one holds each of a word's rows, counted from the lowest
    deficit: int = 0  # what the tool took off each word

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        height, width = -(-rows // self.per_element[0]), columns // self.per_element[1]
        return (width, height) if self.transposed else (height, width)

    def slices(self, rows: range, columns: range) -> tuple[slice, slice]:
        """The elements that hold these rows and columns."""
        height, width = self.per_element
        down = slice(rows.start // height, -(-rows.stop // height))
        across = slice(columns.start // width, columns.stop // width)
        return (across, down) if self.transposed else (down, across)

    def by_rows(self, stored: Tensor, rows: range) -> Tensor:
        """From the elements that `slices` names, these rows. Where rows were packed, each code has a byte."""
        stored = stored.T if self.transposed else stored
        if self.per_element[0] == 1:
            return stored
        shifts = 4 * torch.tensor(self.nibbles, dtype=torch.int32, device=stored.device)[:, None]
        codes = ((stored + self.deficit)[:, None] >> shifts).to(torch.uint8) & 15
        return codes.flatten(0, 1).narrow(0, rows.start % 8, len(rows))

    def values(self, stored: Tensor, rows: range) -> Tensor:
        """The same, with four-bit codes in column order, the lowest nibble first."""
        codes = self.by_rows(stored, rows)
        return codes if self.per_element[0] == 1 else codes[:, 0::2] | (codes[:, 1::2] << 4)
