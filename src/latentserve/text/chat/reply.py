"""Splitting a reply into reasoning, content and tool calls as it streams."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from latentserve.text.tokenizer.markers import BREAK, CLOSE, ELEMENTS, END_THINK, OPEN, SEP, THINK
from latentserve.text.tokenizer.stops import StopStrings
from latentserve.text.tools.base import ToolFormat
from latentserve.text.tools.declarations import ToolChoice
from latentserve.text.tools.reader import EndOfText, Reader, Reading, Sink

# "open": the prompt ends inside the reasoning. "optional": the model may open it with its first token.
Reasoning = Literal["none", "optional", "open"]


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may hold. Its grammar and its parser both follow this."""

    reasoning: Reasoning
    tool_format: ToolFormat
    tool_choice: ToolChoice
    structured: bool = False  # then the answer is content or calls, not both
    # The conversation itself spells the format's markup, which the reply may then be quoting.
    quotes_markup: bool = False
    earlier_calls: int = 0  # Kimi numbers its calls through the whole conversation
    has_tools: bool = False  # even if none may be called
    element_ids: tuple[int, ...] = ()  # the tokens of Kimi K3's markers. If there are any, only they are markup

    @property
    def openers(self) -> list[str]:
        """The markers with which a call may begin."""
        return [] if self.tool_choice.mode == "none" else self.tool_format.openers

    def is_markup(self, text: str) -> bool:
        form = self.tool_format
        return any(marker in text for marker in (form.channels.think, form.channels.end_think, *form.signs))


@dataclass(slots=True)
class CallDelta:
    index: int
    arguments: str = ""
    id: str | None = None  # with the name, in a call's first delta only
    name: str | None = None


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)


class ReplyParser:
    """The merged deltas are the same however the text is cut. Calls are taken to follow the reply's grammar."""

    def __init__(self, shape: ReplyShape, stops: StopStrings | None = None) -> None:
        """The stop strings apply to the content."""
        self.in_reasoning = False
        self._shape = shape
        self._stops = stops or StopStrings()
        self._reader = Reader()
        self._pieces: list[tuple[str | int, str]] = []  # "reasoning", "content" or a call's index; and text
        self._calls: list[tuple[str, str]] = []  # id and name
        self._space = ""  # at the end of the content so far; it is dropped if only markup follows
        self._has_content = self._has_markup = False
        self._read = 0, 0  # how many pieces and calls
        self._steps = self._read_elements() if shape.tool_format.channels is ELEMENTS else self._read_reply()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def push(self, text: str, token: int | None = None) -> None:
        """`token` gave the text. Without it, a marker that is spelled out cannot be told from its token."""
        if self._shape.element_ids and token is not None and token not in self._shape.element_ids:
            text = text.replace("|", BREAK + "|")
        self._reader.text += text
        next(self._steps, None)

    def finish(self) -> None:
        """Lets go of what was held back."""
        self._reader.ended = True
        self.push("")

    def read(self) -> Delta:
        """What is new since the last read."""
        (pieces, calls), self._read = self._read, (len(self._pieces), len(self._calls))
        return self._merge(self._pieces[pieces:], calls)

    def message(self) -> Delta:
        """Everything so far."""
        return self._merge(self._pieces, 0)

    def _merge(self, pieces: Iterable[tuple[str | int, str]], first_new_call: int) -> Delta:
        texts: dict[str | int, list[str]] = {}
        for target, text in pieces:
            texts.setdefault(target, []).append(text)
        delta = Delta("".join(texts.get("reasoning", ())), "".join(texts.get("content", ())))
        for index in texts:
            if isinstance(index, int):
                head = self._calls[index] if index >= first_new_call else ()
                delta.calls.append(CallDelta(index, "".join(texts[index]), *head))
        return delta

    def _sink(self, target: str | int) -> Sink:
        return lambda text: self._pieces.append((target, text.replace(BREAK, "")))

    def _read_reply(self) -> Reading[None]:
        shape, reader, form = self._shape, self._reader, self._shape.tool_format
        marker = None
        with suppress(EndOfText):
            if shape.reasoning != "none" and ((yield from reader.skip(THINK)) or shape.reasoning == "open"):
                self.in_reasoning = True
                marker = yield from self._read_text([END_THINK, *shape.openers], self._sink("reasoning"))
                self.in_reasoning = False
            if marker not in shape.openers:
                marker = yield from self._read_answer()
            while True:
                if marker is not None and marker != END_THINK:
                    self._end_text()
                    self._has_markup = True
                    yield from form.read(marker, reader, shape.tool_choice.tools, self._open_call)
                    self._space += yield from reader.spaces()
                # A model that called from inside its reasoning may yet close it.
                marker = yield from self._read_text([*form.signs, END_THINK], self._add_answer)
        self._end_text()
        if not self._has_markup:
            self._pieces.append(("content", self._space))

    def _read_elements(self) -> Reading[None]:
        """Kimi K3's reply. Every tag ends the element before it, and text outside `think` is content."""
        shape, reader, form = self._shape, self._reader, self._shape.tool_format
        tag = ELEMENTS.think if shape.reasoning == "open" else ELEMENTS.answer
        with suppress(EndOfText):
            while True:
                self.in_reasoning = tag == ELEMENTS.think
                if tag in (ELEMENTS.think, ELEMENTS.answer):
                    sink = self._sink("reasoning") if self.in_reasoning else self._add_answer
                    marker = yield from self._read_text(form.signs, sink)
                else:
                    yield from reader.spaces()
                    marker = yield from reader.until(form.signs, self._add_answer)
                self.in_reasoning = False
                self._end_element()
                tag = ""
                while marker != SEP:  # a tag that another interrupts is dropped
                    if marker == OPEN and (yield from reader.skip(form.call_begin.removeprefix(OPEN))):
                        yield from form.read(form.call_begin, reader, shape.tool_choice.tools, self._open_call)
                        tag = form.call_end
                        break
                    name, end = yield from reader.collect([OPEN, CLOSE, SEP])
                    tag, marker = marker + name + end, end
        self._end_element()

    def _end_element(self) -> None:
        """Its space is its own, and no padding of markup."""
        self._end_text()
        self._pieces.append(("content", self._space))
        self._space = ""

    def _read_answer(self) -> Reading[str]:
        """Up to the first markup."""
        shape, form = self._shape, self._shape.tool_format
        if shape.structured:  # a JSON string may spell an opener, so it counts only at the very start
            for opener in shape.openers:
                if (yield from self._reader.skip(form.lead + opener)) or (yield from self._reader.skip(opener)):
                    return opener
        is_plain = shape.structured or (shape.quotes_markup and not shape.has_tools)
        return (yield from self._read_text([] if is_plain else form.signs, self._add_answer))

    def _read_text(self, markers: list[str], sink: Sink) -> Reading[str]:
        try:
            return (yield from self._reader.until(markers, sink))
        except EndOfText:
            if not self._has_markup:
                sink(self._reader.text)  # a reply may end in `2 <`
            raise

    def _add_answer(self, text: str) -> None:
        self._add_content(self._stops.push(text.replace(BREAK, "")))

    def _end_text(self) -> None:
        self._add_content(self._stops.finish())

    def _add_content(self, text: str) -> None:
        if visible := text.rstrip():
            self._pieces.append(
                ("content", (self._space if self._has_content or not self._has_markup else "") + visible)
            )
            self._has_content = True
            self._space = ""
        self._space += text[len(visible) :]

    def _open_call(self, name: str) -> Sink:
        if self._shape.tool_choice.mode == "none" or self._stops.found is not None:
            return lambda _: None
        form, index, name = self._shape.tool_format, len(self._calls), name.replace(BREAK, "")
        numbered_id = form.header(name, self._shape.earlier_calls + index)
        self._calls.append((numbered_id if form.numbered else f"call_{secrets.token_hex(12)}", name))
        self._pieces.append((index, ""))
        return self._sink(index)
