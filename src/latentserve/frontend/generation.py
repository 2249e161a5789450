"""A request in no API's shape, and its generation: the core's updates go in, and events come out."""

import asyncio
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentserve.errors import ModelError, RequestError
from latentserve.frontend.events import CallArguments, CallStart, Event, Finish, Reasoning, Start, Text, Tokens, Usage
from latentserve.protocol.request import CoreRequest, TokenLogprobs, Update
from latentserve.sampling_params import SamplingParams
from latentserve.text.tokenizer.detokenizer import Detokenizer
from latentserve.text.tokenizer.stops import StopStrings
from latentserve.text.tokenizer.vocabulary import Tokenizer

if TYPE_CHECKING:
    from latentserve.text.chat.prompt import ChatPrompt, ChatRequest
    from latentserve.text.chat.reply import Delta


@dataclass
class GenerationRequest:
    source: "ChatRequest | list[Any]"  # a conversation with its tools, or raw prompts: texts, token ids or `Prompt`s
    params: SamplingParams  # with the output constraint, and the logprobs to report
    stream: bool = False
    cache_salt: str | None = None
    # The API's field that gave `params.max_tokens`. With it, a request that the context cannot hold is refused by
    # that name. Without it, the output is cut where the context ends.
    max_tokens_field: str | None = None
    continuous_usage: bool = False  # `Usage` in every read, not only the first and the last
    add_special_tokens: bool = True  # to raw texts
    prompt_only: bool = False  # the core always samples one token, which is then not reported
    suffix: str | None = None  # the text after a raw prompt's gap, which the model fills
    priority: int = 0  # the lower, the earlier
    interactive: bool = True  # whether someone waits for it. If not, throughput alone counts.


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    cache_salt: str | None = None
    chat: "ChatPrompt | None" = None
    in_vocabulary: bool = False  # already checked, as ids that a user gives are


class Choice:
    """One sequence's output. The lists only grow, so a reader streams by remembering how far it has read."""

    def __init__(
        self, request: CoreRequest, prompt: Prompt, params: SamplingParams, detokenizer: Detokenizer | None
    ) -> None:
        self.request, self.prompt = request, prompt
        strings, include = params.stop_strings, params.include_stop_str_in_output
        self._content_stops = StopStrings(strings, include)
        self.parser = prompt.chat.new_parser(self._content_stops) if prompt.chat else None
        if prompt.chat:  # a stop string that holds markup, such as `</think>`, is meant for the raw text
            strings = [string for string in strings if prompt.chat.shape.is_markup(string)]
        self._raw_stops = StopStrings(strings, include)
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.pieces: list[str] = []  # of the raw text
        self.reasoning_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_cached_tokens = 0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.first_token_at: float | None = None  # by `time.monotonic`; the server's metrics keep both
        self.last_token_at: float | None = None
        self.admitted_at: float | None = None
        self._params = params
        self._detokenizer = detokenizer

    def advance(self, update: Update) -> None:
        if update.finish_reason == "error":
            raise (ModelError if update.model_at_fault else RequestError)(
                update.error or "The engine refused this request."
            )
        if update.num_cached_tokens is not None:
            self.num_cached_tokens, self.admitted_at = update.num_cached_tokens, update.admitted_at
        if update.prompt_logprobs is not None:
            self.prompt_logprobs = update.prompt_logprobs
        self.token_ids += update.token_ids
        self.finish_reason = update.finish_reason
        text_ids = self._note_stop_id(update.token_ids) if update.finish_reason == "stop" else update.token_ids
        if self._detokenizer is not None:
            self._add_text(self._detokenizer, text_ids, len(self.token_ids) - len(update.token_ids))
        if update.logprobs:
            self.logprobs += update.logprobs[: len(self.token_ids) - len(self.logprobs)]

    def _note_stop_id(self, new_ids: list[int]) -> list[int]:
        """Returns the ids that belong in the text."""
        if not new_ids or new_ids[-1] not in self.request.sampling.stop_ids:  # a grammar ended it
            return new_ids
        if new_ids[-1] in (self._params.stop_token_ids or ()):
            self.stop_reason = new_ids[-1]
        return new_ids if self._params.include_stop_str_in_output else new_ids[:-1]

    def _add_text(self, detokenizer: Detokenizer, text_ids: list[int], length: int) -> None:
        for token in text_ids:
            length += 1
            self._raw_stops.active = self._content_stops.active = length > self._params.min_tokens
            text = detokenizer.push(token)
            self.pieces.append(self._raw_stops.push(text))
            if self.parser is not None:
                self.parser.push(text, token)
                self.reasoning_tokens += self.parser.in_reasoning
            if stop := self._raw_stops.found or self._content_stops.found:
                self.finish_reason, self.stop_reason = "stop", stop
                del self.token_ids[length:]
                break
        if self.finish_reason is not None:
            rest = "" if isinstance(self.stop_reason, str) else detokenizer.finish()
            self.pieces.append(self._raw_stops.push(rest) + self._raw_stops.finish())
            if self.parser is not None:
                self.parser.push(rest)
                self.parser.finish()
            if (stop := self._content_stops.found) and not self._raw_stops.found:
                self._cut_raw_text(stop)

    def _cut_raw_text(self, stop: str) -> None:
        """The stop string ends in the last token, unless the parser held it back as the possible start of markup."""
        text = "".join(self.pieces)
        start = text.find(stop, max(len(text) - len("".join(self.pieces[-2:])) - len(stop) + 1, 0))
        start = text.rfind(stop) if start < 0 else start
        self.pieces = [text[: start + len(stop) * self._params.include_stop_str_in_output]]
        self.finish_reason, self.stop_reason = "stop", stop


class Generation:
    """A request's choices: choice `i` continues prompt `i // n`. A slow reader holds nobody up: it gets more a read."""

    def __init__(self, request: GenerationRequest, choices: list[Choice], tokenizer: Tokenizer | None) -> None:
        self.request, self.choices, self.tokenizer = request, choices, tokenizer
        self.id = ""  # the caller's, for the log
        self.arrived = time.monotonic()
        self.unfinished = len(choices)
        self._unread: set[int] = set()
        self._cursors: dict[int, tuple[int, int]] = {}  # by choice: how many tokens and pieces were read
        self._error: Exception | None = None
        self._ready = asyncio.Event()

    def advance(self, index: int, update: Update) -> bool:
        """Whether the choice has finished. If so and `update` has no finish reason, the caller aborts the sequence."""
        choice = self.choices[index]
        choice.advance(update)
        finished = choice.finish_reason is not None
        self._unread.add(index)
        self.unfinished -= finished
        if self.request.stream or not self.unfinished:
            self._ready.set()
        return finished

    def fail(self, error: Exception) -> None:
        if self.unfinished and self._error is None:
            self._error = error
            self._ready.set()

    async def wait(self) -> bool:
        """Waits for output, or if not streamed for the end. False once everything has been read."""
        if self.unfinished:
            await self._ready.wait()
        if self._error is not None:
            raise self._error
        self._ready.clear()
        return bool(self._unread)

    def read(self) -> list[Event]:
        """The events since the last read. Once every choice has finished, any thread may call this."""
        events: list[Event] = []
        indices = sorted(self._unread)
        if self.request.params.prompt_logprobs is not None:
            indices = [index for index in indices if self._first(index).token_ids or self._first(index).finish_reason]
        self._unread.difference_update(indices)
        for index in indices:
            self._read_choice(index, events)
        return events

    def _first(self, index: int) -> Choice:
        """The sibling that computes the prompt's logprobs, for which the others wait."""
        return self.choices[index - index % self.request.params.n]

    def _read_choice(self, index: int, events: list[Event]) -> None:
        choice, request = self.choices[index], self.request
        if (cursor := self._cursors.get(index)) is None:
            events.append(Start(index, choice.request.prompt, self._first(index).prompt_logprobs))
        tokens_read, pieces_read = cursor or (0, 0)
        count, reason, stop_reason = len(choice.token_ids), choice.finish_reason, choice.stop_reason
        self._cursors[index] = count, len(choice.pieces)
        if request.prompt_only:
            count, reason, stop_reason = 0, "length", None
        elif choice.parser is not None:
            events += reply_events(index, choice.parser.read())
        elif text := "".join(choice.pieces[pieces_read:]):
            events.append(Text(index, text))
        events.append(Tokens(index, choice.token_ids[tokens_read:count], choice.logprobs[tokens_read:count]))
        if cursor is None or reason is not None or request.continuous_usage:
            prompt_tokens = len(choice.request.prompt)
            events.append(Usage(index, prompt_tokens, choice.num_cached_tokens, count, choice.reasoning_tokens))
        if reason is not None:
            events.append(Finish(index, reason, stop_reason, choice.parser is not None and choice.parser.has_calls))


def reply_events(index: int, delta: "Delta") -> list[Event]:
    """The rest of a call that is under way comes before any text that follows it."""
    events: list[Event] = [Reasoning(index, delta.reasoning)] if delta.reasoning else []
    events += [CallArguments(index, call.index, call.arguments) for call in delta.calls if call.name is None]
    if delta.content:
        events.append(Text(index, delta.content))
    for call in delta.calls:
        if call.name is not None:
            events.append(CallStart(index, call.index, call.id, call.name, call.arguments))
    return events
