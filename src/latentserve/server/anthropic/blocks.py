"""The messages, content blocks and tools of a request, as Anthropic declares them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, FailFast, Field

from latentserve.server.turns.fields import Node, by_type, or_string
from latentserve.server.turns.transcript import LEFT_OUT

_TEXT_ONLY = "is not supported: this model reads text only"
_BY_TYPE = Field(discriminator="type")


class TextBlock(Node):
    type: Literal["text"]
    text: str


_Texts = list[Annotated[TextBlock, _BY_TYPE, by_type(_TEXT_ONLY)]]
Texts = Annotated[_Texts, FailFast(), or_string(_Texts, "text", type="text")]


def joined(blocks: list[Any]) -> str:
    return "\n".join(block.text for block in blocks)


class PlainSource(Node):
    type: Literal["text"]
    data: str


class ContentSource(Node):
    type: Literal["content"]
    content: Texts


class Document(Node):
    type: Literal["document"]
    source: Annotated[PlainSource | ContentSource, _BY_TYPE, by_type(_TEXT_ONLY)]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        body = self.source.data if isinstance(self.source, PlainSource) else joined(self.source.content)
        return "\n".join(filter(None, (self.title, self.context, body)))


class SearchResult(Node):
    type: Literal["search_result"]
    title: str
    source: str
    content: Texts

    @property
    def text(self) -> str:
        return f"{self.title}\n{self.source}\n{joined(self.content)}"


class ToolReference(Node):
    """A search has found a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str


def _media_as_note(block: Any) -> Any:
    match block:
        case {"type": "image"} | {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            return {"type": "text", "text": LEFT_OUT.format(block["type"])}
    return block


_Results = list[
    Annotated[
        TextBlock | Document | SearchResult | ToolReference,
        _BY_TYPE,
        by_type(_TEXT_ONLY),
        BeforeValidator(_media_as_note),
    ]
]


class ToolResult(Node):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Results, FailFast(), or_string(_Results, "text", type="text")] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolUse(Node):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ThinkingBlock(Node):
    type: Literal["thinking", "redacted_thinking"]  # only Anthropic can read the second, which has no text
    thinking: str = ""
    signature: str = ""


class CustomTool(Node):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Annotated[list[Any], Field([])]
    strict: bool = False
    defer_loading: bool = False


Tool = Annotated[
    CustomTool,
    _BY_TYPE,
    by_type("is a tool that Anthropic hosts or defines. Leave it out, or declare it with an input_schema", "custom"),
]


class ToolName(Node):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Node):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Node):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolName | ToolDefinition, _BY_TYPE, by_type("needs a server that Anthropic hosts")]


_UserBlocks = list[Annotated[TextBlock | ToolResult | Document | SearchResult, _BY_TYPE, by_type(_TEXT_ONLY)]]
_AssistantBlocks = list[
    Annotated[TextBlock | ThinkingBlock | ToolUse, _BY_TYPE, by_type("is not supported in an assistant's message")]
]
_SystemBlocks = list[Annotated[TextBlock | ToolChange, _BY_TYPE, by_type(_TEXT_ONLY)]]
Effort = Literal["low", "medium", "high", "xhigh", "max"]


class UserMessage(Node):
    role: Literal["user"]
    content: Annotated[_UserBlocks, FailFast(), or_string(_UserBlocks, "text", type="text")]


class AssistantMessage(Node):
    role: Literal["assistant"]
    content: Annotated[_AssistantBlocks, FailFast(), or_string(_AssistantBlocks, "text", type="text")]


class TurnConfig(Node):
    effort: Effort | None = None


class SystemMessage(Node):
    role: Literal["system"]
    content: Annotated[_SystemBlocks, FailFast(), or_string(_SystemBlocks, "text", type="text")] = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]
