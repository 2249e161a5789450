"""What the four-bit formats share: the order in which the device keeps their values.

Thirty-two columns fill eight 16-bit words, and nibble `p` of word `j` is column `8p + j`. One mask over a register of
two words thus yields two neighbouring columns, where the tensor cores want a pair of bfloat16 values.
"""

import torch
from torch import Tensor

from latentserve.checkpoint.formats import Format


class FourBit(Format):
    """In the file, a row's nibbles are in column order, the lowest first."""

    dtype = torch.int16
    packing = 4
    fewest_columns = 32

    def arrange(self, stored: Tensor) -> Tensor:
        pairs = stored.contiguous().view(torch.uint8).unflatten(1, (-1, 2, 2, 4))  # [..., p // 2, p % 2, j // 2]
        low, high = pairs.unbind(3)
        words = torch.stack([(low & 15) | (high << 4), (low >> 4) | (high & 0xF0)], -1)
        return words.permute(0, 1, 3, 4, 2).flatten(1).view(self.dtype)

    def draw(self, values: Tensor, generator: torch.Generator) -> float:
        values.view(torch.uint8).random_(generator=generator)
        every_code = (torch.arange(16, device="cpu") * 0x1111).to(self.dtype)
        return self.decode(every_code[None]).std(correction=0).item()


class FourBitInteger(FourBit):
    def draw(self, values: Tensor, generator: torch.Generator) -> float:
        """From -7 to 7. With -8, the mean would pull all tokens to one state, and so to the same experts."""
        pairs = values.view(torch.uint8).random_(1, 16, generator=generator)
        pairs |= torch.empty_like(pairs).random_(1, 16, generator=generator) << 4
        return torch.arange(-7.0, 8.0, device="cpu").std(correction=0).item()


def codes(words: Tensor) -> Tensor:
    """Each column's nibble: [rows, columns] int16."""
    shifts = torch.arange(0, 16, 4, dtype=torch.int16, device=words.device)[:, None]
    return ((words.unflatten(1, (-1, 1, 8)) >> shifts) & 15).flatten(1)
