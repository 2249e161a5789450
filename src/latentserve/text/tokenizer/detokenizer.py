"""Tokens to text as they arrive."""

import codecs

from latentserve.text.tokenizer.vocabulary import Tokenizer


class Detokenizer:
    """One output's text. It works on bytes, so a token costs the same however long the output is."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True, keep_markers: bool = False) -> None:
        """`keep_markers` spares the reasoning and tool markers from being skipped as special tokens."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._spared = tokenizer.marker_ids if keep_markers else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The characters that the token completes."""
        if token in self._skipped and token not in self._spared:
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token))

    def finish(self) -> str:
        """U+FFFD if the output ends inside a character."""
        return self._utf8.decode(b"", final=True)
