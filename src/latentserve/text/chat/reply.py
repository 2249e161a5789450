"""Splitting a reply into reasoning, content and tool calls as it streams."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from latentserve.text.tokenizer.markers import END_THINK, THINK
from latentserve.text.tools.declarations import ToolChoice
from latentserve.text.tools.formats import ToolFormat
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
    earlier_calls: int = 0  # Kimi numbers its calls through the whole conversation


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

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._reader = Reader()
        self._pieces: list[tuple[str | int, str]] = []  # "reasoning", "content" or a call's index; and text
        self._calls: list[tuple[str, str]] = []  # id and name
        self._space = ""  # at the end of the content so far; it is dropped if a call follows
        self._steps = self._read_reply()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def push(self, text: str) -> Delta:
        pieces_before, calls_before = len(self._pieces), len(self._calls)
        self._reader.text += text
        next(self._steps, None)
        return self._merge(self._pieces[pieces_before:], calls_before)

    def finish(self) -> Delta:
        """What was held back."""
        self._reader.ended = True
        return self.push("")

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
        return lambda text: self._pieces.append((target, text))

    def _read_reply(self) -> Reading[None]:
        shape, reader = self._shape, self._reader
        form, content = shape.tool_format, self._sink("content")
        with suppress(EndOfText):
            if shape.reasoning != "none" and ((yield from reader.skip(THINK)) or shape.reasoning == "open"):
                yield from self._read_text([END_THINK], self._sink("reasoning"))
            if shape.tool_choice.mode == "none":
                yield from self._read_text([], content)
            if shape.structured:
                # A JSON string may spell the opener, so it counts only at the very start.
                if not ((yield from reader.skip(form.lead + form.opener)) or (yield from reader.skip(form.opener))):
                    yield from self._read_text([], content)
            else:
                yield from self._read_text([form.opener], self._add_content)
            while True:
                self._space = ""
                yield from form.read(reader, shape.tool_choice.tools, self._open_call)
                yield from reader.until([form.opener], self._add_content)
        if not self._calls:
            content(self._space)

    def _read_text(self, markers: list[str], sink: Sink) -> Reading[None]:
        try:
            yield from self._reader.until(markers, sink)
        except EndOfText:
            sink(self._reader.text)  # a reply may end in `2 <`
            raise

    def _add_content(self, text: str) -> None:
        if visible := text.rstrip():
            self._pieces.append(("content", self._space + visible))
            self._space = ""
        self._space += text[len(visible) :]

    def _open_call(self, name: str) -> Sink:
        form, index = self._shape.tool_format, len(self._calls)
        numbered_id = form.header(name, self._shape.earlier_calls + index)
        self._calls.append((numbered_id if form.numbered else f"call_{secrets.token_hex(12)}", name))
        self._pieces.append((index, ""))
        return self._sink(index)
