"""The items of a request's input, and the messages that they make."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, FailFast, Field, TypeAdapter

from latentserve.server.responses.tools import flat_name
from latentserve.server.service import Json
from latentserve.server.turns.fields import Node, by_type, or_string
from latentserve.server.turns.transcript import LEFT_OUT, Transcript, unpack_reasoning

_BY_TYPE = Field(discriminator="type")


class TextPart(Node):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Node):
    type: Literal["refusal"]
    refusal: str


def _media_as_note(part: Any) -> Any:
    is_media = isinstance(part, dict) and part.get("type") in ("input_image", "input_file", "input_audio")
    return {"type": "input_text", "text": LEFT_OUT.format(part["type"])} if is_media else part


_Part = Annotated[TextPart | RefusalPart, _BY_TYPE, by_type("is not supported: this model reads text only")]
_Parts = Annotated[list[_Part], FailFast(), or_string(list[_Part], "text", type="input_text")]
_Output = Annotated[
    list[Annotated[_Part, BeforeValidator(_media_as_note)]],
    FailFast(),
    or_string(list[_Part], "text", type="input_text"),
]


class MessageItem(Node):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class ReasoningItem(Node):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])
    encrypted_content: str = ""


class CallItem(Node):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""


class OutputItem(Node):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Output


class ItemReference(Node):
    type: Literal["item_reference"]
    id: str


def _typed_reference(item: Any) -> Any:
    is_bare = isinstance(item, dict) and item.get("type") is None and item.keys() - {"type"} == {"id"}
    return item | {"type": "item_reference"} if is_bare else item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | ItemReference,
    _BY_TYPE,
    by_type("is not supported. Send messages, reasoning, and the calls and outputs of your own tools", "message"),
    BeforeValidator(_typed_reference),
]
ITEM: TypeAdapter[Item] = TypeAdapter(Item)


def to_messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    """The instructions and the system and developer messages that follow them are one system prompt."""
    transcript, has_begun = Transcript(), False
    if instructions:
        transcript.add("system", instructions)
    for item in items:
        match item:
            case MessageItem(role="system" | "developer") if not has_begun:
                transcript.add_or_extend("system", "\n\n", _text(item.content))
                continue
            case MessageItem(role="assistant"):
                transcript.reply(_text(item.content, ""))
            case MessageItem():
                transcript.add("user" if item.role == "user" else "system", _text(item.content))
            case ReasoningItem():
                whole = _text(item.content) or unpack_reasoning(item.encrypted_content)
                transcript.reason(whole or _text(item.summary))
            case CallItem():
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                transcript.call(item.call_id, flat_name(item.name, item.namespace), arguments)
            case OutputItem():
                transcript.add("tool", _text(item.output), tool_call_id=item.call_id)
        has_begun = True
    return transcript.messages()


def _text(parts: list[TextPart | RefusalPart], separator: str = "\n") -> str:
    return separator.join(part.text if isinstance(part, TextPart) else part.refusal for part in parts)
