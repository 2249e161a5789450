"""Enforcing a grammar token by token, through llguidance."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from latentserve.errors import RequestError
from latentserve.text.grammar.lark import brief
from latentserve.text.tokenizer.markers import DSML
from latentserve.text.tokenizer.vocabulary import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Matcher:
    """One sequence's place in its grammar. Stop ids are handled here, so a model may have any number of them."""

    def __init__(self, inner: "LLMatcher", vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._inner = inner
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._stops_accepted = 0

    @property
    def error(self) -> str | None:
        """Set when the grammar outgrows llguidance's limits or runs into a dead end. The request must then fail."""
        if not self._inner.is_error():
            return None
        return f"The grammar cannot be enforced: {brief(self._inner.get_error())}. Correct or simplify it."

    @property
    def finished(self) -> bool:
        """Nothing but a stop id may follow, or one was accepted."""
        return self._stops_accepted > 0 or (self._inner.is_stopped() and not self._inner.is_error())

    def fill_mask(self, row: np.ndarray) -> None:
        """row: int32 [ceil(vocab_size / 32)]. Bit i % 32 of word i // 32 is set if token i is allowed.

        After an error only the stop ids are.
        """
        words = row.view(np.uint32)
        if self._stops_accepted:
            words[:] = 0
        else:
            words[:] = np.frombuffer(self._inner.compute_bitmask(), np.uint32, len(words))
            if spare := -self._vocab_size % 32:
                words[-1] &= 0xFFFFFFFF >> spare
        may_stop = self._may_stop() or self._inner.is_error()
        for token in self._stop_ids:
            bit = np.uint32(1 << token % 32)
            words[token // 32] = words[token // 32] | bit if may_stop else words[token // 32] & ~bit

    def accept(self, token: int) -> bool:
        """A token that is refused changes nothing."""
        if token in self._stop_ids:
            allowed = self._may_stop()
            self._stops_accepted += allowed
            return allowed
        if self._stops_accepted or not 0 <= token < self._vocab_size:
            return False
        return self._inner.try_consume_tokens([token]) == 1

    def rollback(self, count: int) -> None:
        """Takes back the last accepted tokens."""
        stops = min(count, self._stops_accepted)
        self._stops_accepted -= stops
        if count > stops:
            self._inner.rollback(count - stops)

    def _may_stop(self) -> bool:
        return self._stops_accepted > 0 or self._inner.is_accepting()


class GrammarCompiler:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_ids = frozenset(token for token in stop_ids if 0 <= token < vocab_size)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def index_vocabulary(self) -> "LLTokenizer":
        """Once only. llguidance holds the GIL for it, up to a second, so a server calls this before it serves."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._vocabulary is None:
                source = _Vocabulary(self._tokenizer, self._vocab_size, self._stop_ids)
                self._vocabulary = LLTokenizer(TokenizerWrapper(source))
            return self._vocabulary

    def compile(self, grammar: str) -> Matcher:
        """Blocks, without the GIL."""
        from llguidance import LLMatcher, LLParserLimits

        inner = LLMatcher(self.index_vocabulary(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        inner.compute_bitmask()  # the first mask is the dearest, and shows a grammar that nothing satisfies
        matcher = Matcher(inner, self._vocab_size, self._stop_ids)
        if matcher.error:
            raise RequestError(matcher.error)
        return matcher


class _Vocabulary:
    """What llguidance reads of a tokenizer. Its end token is one past the model's ids, and never reaches a mask."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = vocab_size
        self.tokens = [*map(tokenizer.token_bytes, range(vocab_size)), b"<end>"]
        # A special token matches no text; a grammar can only name it.
        special = {token for text, token in tokenizer.controls.items() if text != DSML and token < vocab_size}
        self.special_token_ids = sorted({*special, *stop_ids, vocab_size})
        for token, piece in enumerate(self.tokens):
            if piece.startswith(b"\xff"):  # llguidance's own sign for a special token, and never valid UTF-8
                self.tokens[token] = b""

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
