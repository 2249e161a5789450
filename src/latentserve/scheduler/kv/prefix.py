"""Keys of the prefix cache."""

import struct
from hashlib import sha256


class PrefixKeys:
    """`keys[i]` names the content of page `i` of a growing token list: a strong hash of every token up to its end.

    Where a cached row also depends on the token after its own, a `lookahead` of 1 takes that token in too.
    """

    def __init__(self, tokens: list[int], page_size: int, salt: str | None, lookahead: int = 0) -> None:
        self.tokens = tokens
        self.lookahead = lookahead
        self._page_size = page_size
        self._chain = [sha256(ascii(salt).encode()).digest()]

    def __getitem__(self, page: int) -> bytes:
        while len(self._chain) < page + 2:
            start = (len(self._chain) - 1) * self._page_size
            content = self.tokens[start : start + self._page_size + self.lookahead]
            self._chain.append(sha256(self._chain[-1] + struct.pack(f"{len(content)}i", *content)).digest())
        return self._chain[page + 1]
