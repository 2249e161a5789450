"""Enforcing a constraint token by token. Its grammar goes through llguidance."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from latentserve.errors import RequestError
from latentserve.text.grammar.constraint import Constraint
from latentserve.text.grammar.lark import SLICES, TEXT_MARKERS, brief
from latentserve.text.grammar.limits import parser_limits
from latentserve.text.grammar.token_rules import Bans, Budget, has_bit, set_bit
from latentserve.text.tokenizer.vocabulary import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Matcher:
    """One sequence's place in its constraint."""

    def __init__(self, grammar: "_Grammar | None", bans: Bans | None, budget: Budget | None, vocab_size: int) -> None:
        self._grammar, self._bans, self._budget = grammar, bans, budget
        # Copies share a lexer, and an error in it stays. Whoever keeps this matcher sets it when a copy has failed.
        self.spoiled = False
        self._vocab_size = vocab_size
        self._tokens: list[int] = []
        self._stuck_at: int | None = None  # the number of tokens after which none was allowed

    @property
    def error(self) -> str | None:
        """Set when the grammar outgrows llguidance's limits or runs into a dead end. The request must then fail."""
        if self._stuck_at is not None:
            return "No token is left that 'allowed_token_ids', 'bad_words' and the grammar all allow. Relax one."
        return self._grammar.error if self._grammar else None

    @property
    def finished(self) -> bool:
        """Nothing but a stop id may follow, or the grammar has accepted one."""
        return self._grammar is not None and self._grammar.finished

    @property
    def ends_with_filler(self) -> bool:
        """The model has no stop id, so a finished grammar allows a token that must be left out of the output."""
        return self._grammar is not None and not self._grammar.stop_ids

    def copy(self) -> "Matcher":
        """Far cheaper than compiling again, unless the constraint `may_be_slow`."""
        twin = copy.copy(self)
        twin._tokens, twin._budget = list(self._tokens), self._budget and self._budget.copy()
        twin._grammar = self._grammar and self._grammar.copy()
        return twin

    def fill_mask(self, row: np.ndarray) -> None:
        """row: int32 [ceil(vocab_size / 32)]. Bit i % 32 of word i // 32 is set if token i is allowed.

        It is never empty. After an error in the grammar, only the stop ids are allowed.
        """
        words = row.view(np.uint32)
        if self._grammar:
            self._grammar.fill_mask(words)
        else:
            words[:] = 0xFFFFFFFF
        if spare := -self._vocab_size % 32:
            words[-1] &= 0xFFFFFFFF >> spare
        if self._budget and (forced := self._budget.forced()) is not None and has_bit(words, forced):
            words[:] = 0
            set_bit(words, forced, True)
        elif self._bans and not self.finished and not self._bans.apply(words, self._tokens):
            self._stuck_at = len(self._tokens)

    def accept(self, token: int) -> bool:
        """A token that the grammar refuses changes nothing."""
        if not 0 <= token < self._vocab_size or (self._grammar and not self._grammar.accept(token)):
            return False
        self._tokens.append(token)
        if self._budget:
            self._budget.accept(token)
        return True

    def rollback(self, count: int) -> None:
        """Takes back the last accepted tokens."""
        del self._tokens[len(self._tokens) - count :]
        for part in (self._grammar, self._budget):
            if part is not None:
                part.rollback(count)
        if self._stuck_at is not None and self._stuck_at > len(self._tokens):
            self._stuck_at = None


class _Grammar:
    """Stop ids are handled here, so a model may have any number of them."""

    def __init__(
        self, constraint: Constraint, parser: Callable[[str], "LLMatcher"], probe: list[int], stop_ids: frozenset[int]
    ) -> None:
        self._sources = [source for source in (constraint.grammar, constraint.relaxed) if source is not None]
        self._matchers = [*map(parser, self._sources)]
        self._own_parser = parser if constraint.may_be_slow else None
        self._probe = probe
        self.stop_ids = stop_ids
        self._stops_accepted = 0
        self._has_begun = False

    @property
    def error(self) -> str | None:
        for matcher in self._matchers:
            if matcher.is_error():
                return f"The grammar cannot be enforced: {brief(matcher.get_error())}. Correct or simplify it."
        return None

    @property
    def finished(self) -> bool:
        return self._stops_accepted > 0 or (self._matchers[0].is_stopped() and not self.error)

    def copy(self) -> "_Grammar":
        twin = copy.copy(self)
        if self._own_parser and not self._has_begun:
            twin._matchers = [*map(self._own_parser, self._sources)]
        else:
            twin._matchers = [matcher.deep_copy() for matcher in self._matchers]
        return twin

    def fill_mask(self, words: np.ndarray) -> None:
        if self._stops_accepted:
            words[:] = 0
        else:
            exact, source = self._matchers[0], self._matchers[-1]
            if source is not exact and exact.validate_tokens(self._probe) < len(self._probe):
                source = exact  # a limit may be within a token's reach
            words[:] = np.frombuffer(source.compute_bitmask(), np.uint32, len(words))
        may_stop = self._may_stop() or self.error is not None
        for token in self.stop_ids:
            set_bit(words, token, may_stop)
        if not self.stop_ids and (self.finished or self.error):
            set_bit(words, 0, True)

    def accept(self, token: int) -> bool:
        self._has_begun = True
        if token in self.stop_ids:
            allowed = self._may_stop()
            self._stops_accepted += allowed
            return allowed
        return not self._stops_accepted and all(matcher.try_consume_tokens([token]) for matcher in self._matchers)

    def rollback(self, count: int) -> None:
        stops = min(count, self._stops_accepted)
        self._stops_accepted -= stops
        for matcher in self._matchers if count > stops else ():
            matcher.rollback(count - stops)

    def _may_stop(self) -> bool:
        return self._stops_accepted > 0 or self._matchers[0].is_accepting()


class GrammarCompiler:
    """Safe to share between threads. Without a tokenizer it takes only constraints on token ids."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._stop_ids = frozenset(token for token in stop_ids if 0 <= token < vocab_size)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._probe: list[int] = []  # plain letters, as many as the longest token has bytes

    def index_vocabulary(self) -> "LLTokenizer":
        """Once only. llguidance holds the GIL for it, up to a second, so a server calls this before it serves."""
        from llguidance import LLTokenizer, TokenizerWrapper

        assert self._tokenizer is not None
        with self._lock:
            if self._vocabulary is None:
                source = _Vocabulary(self._tokenizer, self.vocab_size, self._stop_ids)
                self._vocabulary = LLTokenizer(TokenizerWrapper(source), slices=SLICES)
                self._probe = self._vocabulary.greedy_tokenize("a" * max(map(len, source.tokens)))
            return self._vocabulary

    def compile(self, encoded: str) -> Matcher:
        """From `Constraint.encode`. Blocks, without the GIL."""
        try:
            constraint = Constraint.decode(encoded)
        except (TypeError, ValueError) as error:
            raise RequestError(f"The constraint cannot be enforced: {error}.") from None
        grammar = bans = budget = None
        if constraint.grammar is not None:
            self.index_vocabulary()
            grammar = _Grammar(constraint, self._parser, self._probe, self._stop_ids)
            grammar.fill_mask(np.empty(-(-self.vocab_size // 32), np.uint32))  # shows a grammar that nothing satisfies
            if grammar.error:
                raise RequestError(grammar.error)
        if constraint.allowed_token_ids is not None or constraint.bad_words:
            bans = Bans(constraint.allowed_token_ids, constraint.bad_words, self.vocab_size)
        if constraint.thinking_budget is not None:
            assert self._tokenizer is not None
            budget = Budget(constraint.thinking_budget, self._tokenizer.token_bytes)
        return Matcher(grammar, bans, budget, self.vocab_size)

    def _parser(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self.index_vocabulary(), grammar, log_level=0, limits=parser_limits())


class _Vocabulary:
    """What llguidance reads of a tokenizer. Its end token is one past the model's ids, and never reaches a mask."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = vocab_size
        self.tokens = [*map(tokenizer.token_bytes, range(vocab_size)), b"<end>"]
        # A special token matches no text; a grammar can only name it.
        special = {token for text, token in tokenizer.controls.items() if text not in TEXT_MARKERS}
        self.special_token_ids = sorted(token for token in {*special, *stop_ids, vocab_size} if token <= vocab_size)
        for token, piece in enumerate(self.tokens):
            if piece.startswith(b"\xff"):  # llguidance's own sign for a special token, and never valid UTF-8
                self.tokens[token] = b""

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
