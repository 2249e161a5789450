"""Writing grammars in llguidance's dialect of Lark. The library is imported only when one is written."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from latentserve.errors import RequestError
from latentserve.text.grammar.constraint import Constraint
from latentserve.text.grammar.limits import MAX_GRAMMAR_CHARACTERS, check_limit, parser_limits
from latentserve.text.tokenizer.markers import DSML, ELEMENT_MARKERS, END_THINK, THINK, MarkerSet

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

ANY_TEXT = "/(?s:.*)/"
# Ends what is to be excluded. llguidance sees at once that nothing escapes "not nothing", whereas after ANY_TEXT
# it searches every remaining length of a `maxLength` string, and runs out of fuel.
ANYTHING = r"(~/[^\s\S]/)"
# Grammars read these tokens as text. DSML is only a part of its tags, and code in an argument may quote the others.
TEXT_MARKERS = (DSML, THINK, END_THINK)
# Characters that neither begin nor complete a marker; and those of a tool's name, if it is not declared.
_INERT = "[^<>｜]"
NAME_CHARACTER = r"[[A-Za-z0-9_.\-[^\x00-\x7F]]&&[^｜]]"
# A mask that walks the whole vocabulary takes 3 ms. llguidance skips the tokens of each slice that it can see to be
# allowed, which it can only where a lexeme goes on as a plain repetition of the slice's characters.
_IN_STRING = r'[^"\\\x00-\x1F\x7F<>｜]'
SLICES = [f"{_INERT}+", f"{_IN_STRING}+", f"{_IN_STRING}{{1,30}}", f"{_IN_STRING}{{1,10}}", f"{NAME_CHARACTER}+"]
# Forcing would allow only one tokenisation of fixed text, and at a fork it can spell a marker out.
# With `ignore_once`, a `%json` value shares the lexer of the rules around it.
_OPTIONS = '%llguidance {"no_forcing": true, "ignore_once": true}'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def times(least: int, most: int | None) -> str:
    """The suffix of a repetition, in a regex or a rule."""
    return f"{{{least},{'' if most is None else most}}}"


def scalar(schema: dict[str, Any]) -> str:
    """A number or a string that llguidance's own JSON compiler makes a lexeme of."""
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


def without(text: str, markers: Iterable[str]) -> str:
    """A terminal for what matches the terminal `text` and spells none of the markers."""
    return f"(({text}) & ~({ANY_TEXT} {either(map(quoted, markers))} {ANYTHING}))"


def brief(message: str) -> str:
    """llguidance goes on to quote the grammar, most of which the user did not write."""
    lines = [line.strip() for line in message.splitlines()[:4] if not re.match(r" *\d+ \| ", line)]
    return " ".join(line[:200] for line in lines if line.strip("^") and line != "<backtrace>")


class GrammarWriter:
    """Collects rules. Its methods return expressions for use in further rules.

    llguidance's lexer is greedy and never backs up: a lexeme ends only where no lexeme can go on.
    """

    def __init__(self, marker_tokens: Mapping[str, int], param: str) -> None:
        self.marker_tokens = marker_tokens
        self._token_set = MarkerSet(marker_tokens.keys() - set(TEXT_MARKERS))
        self._tokens_only = tuple(marker for marker in ELEMENT_MARKERS if marker in marker_tokens)
        self._param = param
        self._names: dict[tuple[str, str, str | None], str] = {}
        self._definitions: dict[str, str] = {}  # by name
        self._relaxed: dict[str, str] = {}
        self._subgrammars: dict[str, str] = {}
        self._may_be_slow = False
        self._count = 0
        self._size = 0

    def literal(self, text: str) -> str:
        """The text, with each marker as its token where the vocabulary has one."""
        pieces = self._token_set.split(text)
        return " ".join(self.token(piece) if i % 2 else quoted(piece) for i, piece in enumerate(pieces) if piece)

    def token(self, marker: str) -> str:
        return f"<[{self.marker_tokens[marker]}]>" if marker in self.marker_tokens else quoted(marker)

    def optional(self, text: str) -> str:
        return f"({self.literal(text)})?" if text else ""

    def rule(self, expression: str, relaxed: str | None = None) -> str:
        """`relaxed` is the same without a long length limit: see `Constraint.relaxed`."""
        return self._name("r", expression, relaxed)

    def terminal(self, expression: str) -> str:
        return self._name("T", expression)

    def declare(self, prefix: str = "r") -> str:
        """The name of a rule that is defined later, so that rules can refer to each other."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, expression: str) -> None:
        self._spend(expression)
        self._definitions[name] = expression or '""'

    def text(self, markers: Sequence[str] = (), may_be_empty: bool = True) -> str:
        """Any text that spells none of the markers. Only a tag or a token may follow it.

        The markers must be tags, or parts of tags that end in `｜`. The text is lexed in pieces, a new one at each `<`,
        so that a plain repetition, whose mask is cheap, is under way at almost every token.
        """
        if not (markers := self._spellable(markers)):
            return ANY_TEXT if may_be_empty else "/(?s:.+)/"
        bare, unclosed = "/[^<]+/", "/<[^<>]*/"
        if parts := [marker for marker in markers if not marker.endswith(">")]:
            bare = self.rule(f"{self.terminal(without(bare, parts))} | /[^<｜]+/")
            unclosed = f"{self.terminal(without(unclosed, parts))} | /<{_INERT}*/"
        tag = self.rule(f"{unclosed} | {self.terminal(without('/<[^<>]*>/', markers))} {bare}?")
        return self.rule(f"{bare}? {tag}*" if may_be_empty else f"({bare} | {tag}) {tag}*")

    def other_name(self, character: str, names: Iterable[str]) -> str:
        """One or more of the characters that make none of the names."""
        other = self.terminal(f"/{character}+/ & ~{either(map(quoted, names))}")
        # The second option never completes. It keeps the mask cheap at the end of one of the names.
        return self.rule(rf"{other} | /{character}+/ /[^\s\S]/")

    def text_until(self, end: str, text: str = ANY_TEXT, markers: Sequence[str] = ()) -> str:
        """What matches the terminal `text` and spells neither `end` nor the markers, and then `end`."""
        head, *rest = self._token_set.split(end)
        if markers := self._spellable([end, *markers]):
            text = without(text, markers)
        # Text that runs up to fixed text has to be one lexeme with it.
        return f"{self.terminal(f'{text} {quoted(head)}')} {self.literal(''.join(rest))}"

    def _spellable(self, markers: Iterable[str]) -> list[str]:
        """Those that are markup even in ordinary tokens."""
        return [marker for marker in markers if not marker.startswith(self._tokens_only)]

    def lark(self, source: str, may_be_slow: bool = False) -> str:
        self._may_be_slow |= may_be_slow
        self._spend(source)
        return "@" + self._subgrammars.setdefault(source, f"g{len(self._subgrammars)}")

    def finish(self, start: str) -> Constraint:
        """The whole grammar. If the user wrote a part of it, it is validated, without holding the GIL."""
        from llguidance import LLMatcher

        grammar = self._assemble(start, self._definitions)
        if self._subgrammars:
            failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=parser_limits())
            if failed:
                error = brief(messages[0])
                raise RequestError(f"'{self._param}' cannot be enforced: {error}. Correct or simplify it.", self._param)
        relaxed = self._assemble(start, self._definitions | self._relaxed) if self._relaxed else None
        return Constraint(grammar, relaxed, self._may_be_slow)

    def _assemble(self, start: str, definitions: dict[str, str]) -> str:
        lines = [_OPTIONS, f"start: {start}", *(f"{name}: {body}" for name, body in definitions.items())]
        sources = {"\n".join(lines): "reply"} | self._subgrammars
        return json.dumps({"grammars": [{"name": name, "lark_grammar": source} for source, name in sources.items()]})

    def _name(self, prefix: str, expression: str, relaxed: str | None = None) -> str:
        key = prefix, expression, relaxed
        if key not in self._names:
            name = self._names[key] = self.declare(prefix)
            self.define(name, expression)
            if relaxed:
                self._relaxed[name] = relaxed
        return self._names[key]

    def _spend(self, definition: str) -> None:
        self._size += len(definition)
        check_limit(self._size, MAX_GRAMMAR_CHARACTERS, "its grammar's length", self._param)


@cache
def _byte_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])


def _byte_matcher(grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(_byte_vocabulary(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


@lru_cache(1024)
def fault_of(expression: str) -> str | None:
    """Why llguidance cannot enforce a terminal or a `%json` value, or None if it can."""
    matcher = _byte_matcher(f"start: {expression}" if expression.startswith("%") else f"start: T\nT: {expression}")
    matcher.compute_bitmask()
    return re.sub(r"^at \d+\(\d+\): ", "", brief(matcher.get_error())) if matcher.is_error() else None


def compiles(grammar: str) -> bool:
    """Whether a written grammar is within llguidance's limits, which only compiling shows, with any vocabulary."""
    from llguidance import LLMatcher

    with_known_tokens = re.sub(r"<\[\d+\]>", f"<[{_byte_vocabulary().eos_token}]>", grammar)
    return not LLMatcher(_byte_vocabulary(), with_known_tokens, log_level=0, limits=parser_limits()).is_error()


def is_sentence(grammar: str, text: str) -> bool:
    matcher = _byte_matcher(grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
