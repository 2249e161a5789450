"""How to generate for one request."""

import copy
import math
from dataclasses import dataclass, field
from enum import Enum
from numbers import Integral, Real
from typing import Any

from latentserve.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOKEN_IDS = 4096  # in `stop_token_ids` and in `logit_bias`
MAX_BAD_WORDS = 1024
CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

# name: (lowest, highest, whether the lowest itself is allowed)
_NUMBERS = {
    "temperature": (0, 1e6, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, True),
    "presence_penalty": (-2, 2, True),
    "frequency_penalty": (-2, 2, True),
    "repetition_penalty": (0, 1e6, False),
}
# name: (lowest, whether None is allowed)
_INTEGERS = {
    "n": (1, False),
    "top_k": (-1, False),
    "max_tokens": (1, True),
    "min_tokens": (0, False),
    "logprobs": (0, True),
    "prompt_logprobs": (0, True),
    "seed": (-(2**63), True),
    "thinking_token_budget": (-1, True),
    "truncate_prompt_tokens": (-1, True),
}
_SWITCHES = ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return is_integer(value) or (isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value))


def _require(holds: bool, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise RequestError(f"{name} must be {wanted}, not {value!r:.80}.", name)


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A constraint on the output. Set exactly one of the first six fields."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool = False
    strict: bool = True  # refuse a schema that cannot be enforced in full, rather than enforce the rest
    source: str = field(default="structured_outputs", repr=False, compare=False)  # the field that errors name

    def __post_init__(self) -> None:
        self.check()

    @property
    def constraint(self) -> tuple[str, Any]:
        """The field that is set, and its value."""
        return next((kind, getattr(self, kind)) for kind in CONSTRAINTS if getattr(self, kind) not in (None, False))

    def check(self) -> None:
        given = [kind for kind in CONSTRAINTS if getattr(self, kind) not in (None, False)]
        name = self.source
        _require(len(given) == 1, name, f"exactly one of {', '.join(CONSTRAINTS)}", given)
        for switch in ("disable_any_whitespace", "strict"):
            value = getattr(self, switch)
            _require(isinstance(value, bool), f"{name}.{switch}", "true or false", value)
        _require(isinstance(self.json, dict | str | None), f"{name}.json", "a JSON schema", self.json)
        _require(isinstance(self.regex, str | None), f"{name}.regex", "a string", self.regex)
        _require(isinstance(self.grammar, str | None), f"{name}.grammar", "a string", self.grammar)
        if self.choice is not None:
            listed = isinstance(self.choice, list) and all(isinstance(choice, str) for choice in self.choice)
            _require(listed and bool(self.choice), f"{name}.choice", "a list of one or more strings", self.choice)


class RequestOutputKind(Enum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    """Names and defaults are vLLM's. A value of the wrong type or out of range raises a ValueError."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # vLLM's fast tokenizers add none either way, and neither do we
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None  # -1 sets none
    truncate_prompt_tokens: int | None = None  # keeps the last so many; -1 keeps what fits

    def __post_init__(self) -> None:
        self.check()

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def check(self) -> None:
        """Runs again when a request is made, since fields can be assigned."""
        self._check_scalars()
        self._check_stops()
        _require(
            isinstance(self.output_kind, RequestOutputKind), "output_kind", "a RequestOutputKind", self.output_kind
        )
        self._check_bans()
        if self.logit_bias is not None:
            bias = self.logit_bias
            mapped = isinstance(bias, dict) and all(is_integer(key) and _is_number(bias[key]) for key in bias)
            _require(mapped, "logit_bias", "a mapping from token ids to finite numbers", bias)
            _require(len(bias) <= MAX_TOKEN_IDS, "logit_bias", f"at most {MAX_TOKEN_IDS} entries", len(bias))
        if (constraint := self.structured_outputs) is not None:
            typed = isinstance(constraint, StructuredOutputsParams)
            _require(typed, "structured_outputs", "a StructuredOutputsParams", constraint)
            constraint.check()

    def _check_scalars(self) -> None:
        for name, (lowest, highest, closed) in _NUMBERS.items():
            value = getattr(self, name)
            fits = _is_number(value) and lowest <= value <= highest and (closed or value != lowest)
            _require(fits, name, f"a number in {'[' if closed else '('}{lowest}, {highest:g}]", value)
        for name, (least, optional) in _INTEGERS.items():
            value = getattr(self, name)
            fits = (optional and value is None) or (is_integer(value) and least <= value < 2**64)
            _require(fits, name, f"a 64-bit integer of at least {least}", value)
        for name in _SWITCHES:
            _require(isinstance(getattr(self, name), bool), name, "true or false", getattr(self, name))
        _require(self.truncate_prompt_tokens != 0, "truncate_prompt_tokens", "positive, or -1", 0)
        if self.max_tokens is not None:
            wanted = f"at most max_tokens ({self.max_tokens})"
            _require(self.min_tokens <= self.max_tokens, "min_tokens", wanted, self.min_tokens)

    def _check_bans(self) -> None:
        if (ids := self.allowed_token_ids) is not None:
            listed = isinstance(ids, list | tuple | set) and all(map(is_integer, ids))
            _require(listed and bool(ids), "allowed_token_ids", "a list of one or more token ids", ids)
        if (words := self.bad_words) is not None:
            _require(isinstance(words, list | tuple), "bad_words", "a list of strings", words)
            _require(len(words) <= MAX_BAD_WORDS, "bad_words", f"at most {MAX_BAD_WORDS} strings", len(words))
            for word in words:
                fits = isinstance(word, str) and bool(word) and len(word) <= MAX_STOP_LENGTH
                _require(fits, "bad_words", f"made of strings of 1 to {MAX_STOP_LENGTH} characters", word)

    def _check_stops(self) -> None:
        _require(isinstance(self.stop, str | list | tuple | None), "stop", "a string or a list of them", self.stop)
        stops = self.stop_strings
        _require(len(stops) <= MAX_STOP_STRINGS, "stop", f"at most {MAX_STOP_STRINGS} strings", len(stops))
        for stop in stops:
            fits = isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH
            _require(fits, "stop", f"made of strings of 1 to {MAX_STOP_LENGTH} characters", stop)
        if stops and not self.detokenize:
            raise RequestError("Stop strings need text: set detokenize=True, or use stop_token_ids.", "stop")
        if (ids := self.stop_token_ids) is not None:
            listed = isinstance(ids, list | tuple | set) and all(map(is_integer, ids))
            _require(listed, "stop_token_ids", "a list of token ids", ids)
            _require(len(ids) <= MAX_TOKEN_IDS, "stop_token_ids", f"at most {MAX_TOKEN_IDS} ids", len(ids))
