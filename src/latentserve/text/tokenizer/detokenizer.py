"""Tokens to text as they arrive, up to a stop string."""

import codecs
from collections.abc import Sequence

from latentserve.text.tokenizer.markers import partial_match_length
from latentserve.text.tokenizer.vocabulary import Tokenizer


class Detokenizer:
    """One output's text. It works on bytes, so a token costs the same however long the output is."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        include_stop_str: bool = False,
        skip_special_tokens: bool = True,
        keep_markers: bool = False,
    ) -> None:
        """`keep_markers` spares the reasoning and tool markers from being skipped as special tokens."""
        self.stop_reason: str | None = None  # the stop string that ended the text
        self._tokenizer = tokenizer
        self._stop = [string for string in stop if string]
        self._tokens_until_stop = min_tokens
        self._include_stop_str = include_stop_str
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._spared = tokenizer.marker_ids if keep_markers else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # may be the start of a stop string

    def push(self, token: int) -> str:
        """The text that no later token can take back."""
        self._tokens_until_stop -= 1
        if self.stop_reason is not None or (token in self._skipped and token not in self._spared):
            return ""
        text = self._held + self._utf8.decode(self._tokenizer.token_bytes(token))
        if not self._stop:
            return text
        if self._tokens_until_stop < 0 and (found := self._first_stop(text)):
            end, start, self.stop_reason = found
            return text[: end if self._include_stop_str else start]
        safe = len(text) - partial_match_length(text, self._stop)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back."""
        held, self._held = self._held, ""
        return "" if self.stop_reason is not None else held + self._utf8.decode(b"", final=True)

    def _first_stop(self, text: str) -> tuple[int, int, str] | None:
        """(end, start, string) of the match that ends first. One that ended in the held text came too early."""
        starts = [(text.find(string, max(0, len(self._held) - len(string) + 1)), string) for string in self._stop]
        return min(((start + len(string), start, string) for start, string in starts if start >= 0), default=None)
