"""The order in which the device keeps four-bit values.

Thirty-two columns fill eight 16-bit words, and nibble `p` of word `j` is column `8p + j`. One mask over a register of
two words thus yields two neighbouring columns, where the tensor cores want a pair of bfloat16 values.
"""

import torch
from torch import Tensor


def interleave(stored: Tensor) -> Tensor:
    """From rows whose nibbles are in column order, the lowest first, to [rows, columns / 4] int16."""
    pairs = stored.contiguous().view(torch.uint8).unflatten(1, (-1, 2, 2, 4))  # [.., byte of the word, nibble, j // 2]
    low, high = pairs.unbind(3)
    words = torch.stack([(low & 15) | (high << 4), (low >> 4) | (high & 0xF0)], -1)
    return words.permute(0, 1, 3, 4, 2).flatten(1).view(torch.int16)


def codes(words: Tensor) -> Tensor:
    """Each column's nibble: [rows, columns] int16."""
    shifts = torch.arange(0, 16, 4, dtype=torch.int16, device=words.device)[:, None]
    return ((words.unflatten(1, (-1, 1, 8)) >> shifts) & 15).flatten(1)
