"""The request's body, and the request that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, FailFast, Field, PrivateAttr, SkipValidation, Tag

from latentserve.errors import RequestError
from latentserve.frontend.generation import GenerationRequest
from latentserve.sampling_params import StructuredOutputsParams
from latentserve.server.responses.items import ITEM, Item, ItemReference, to_messages
from latentserve.server.responses.store import MAX_ENTRY_BYTES, Store
from latentserve.server.responses.tools import HOSTED, AllowedTools, Callee, NamedChoice, Tool, read_choice, read_tools
from latentserve.server.service import Json
from latentserve.server.turns.fields import Node, TurnBody, by_type, or_string
from latentserve.text.chat.prompt import ChatRequest

FORGOTTEN = "Only the latest responses are kept, in one server's memory, and none with store set to false."
_LOGPROBS = "Use /v1/chat/completions for logprobs."
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}
_Choice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[NamedChoice | AllowedTools, Field(discriminator="type"), by_type(HOSTED), Tag("object")],
    Discriminator(lambda value: "mode" if isinstance(value, str) else "object"),
]


class ReasoningConfig(Node):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class PlainFormat(Node):
    type: Literal["text", "json_object"]


class SchemaFormat(Node):
    type: Literal["json_schema"]
    name: str = "output"
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class TextConfig(Node):
    format: PlainFormat | SchemaFormat = Field(default=PlainFormat(type="text"), discriminator="type")
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponseBody(TurnBody):
    REFUSED: ClassVar = {
        "background": "Keep the connection open, or use latentserve run-batch.",
        "conversation": "Use previous_response_id, or send the items.",
        "prompt": "Send its text as instructions.",
        "context_management": "Shorten the input in the client.",
        "max_tokens": "Use max_output_tokens.",
        "response_format": "Use text.format.",
        "top_logprobs": _LOGPROBS,
    }
    # `max_tool_calls` counts hosted tools only.
    BOOKKEEPING: ClassVar = {"client_metadata", "stream_options", "max_tool_calls", "storage_routing"}

    input: Annotated[list[Item], FailFast(), or_string(list[Item], "content", role="user")] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    stop: SkipValidation[str | list[str] | None] = None
    tools: Annotated[list[Tool], FailFast(), Field([])]
    tool_choice: _Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    include: Annotated[list[str], FailFast(), Field([])]
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, an input that does not fit is refused
    metadata: dict[str, Any] = Field({})

    _items: list[Item] = PrivateAttr()
    _callees: dict[str, Callee] = PrivateAttr()

    @property
    def items(self) -> list[Item]:
        """The whole conversation, once `to_request` has taken its earlier parts from the store."""
        return self._items

    @property
    def callees(self) -> dict[str, Callee]:
        return self._callees

    def to_request(self, sampling_defaults: Json, store: Store) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise RequestError(f"include: message.output_text.logprobs is not supported. {_LOGPROBS}", "include")
        self._items = [*self._earlier_items(store), *self._own_items(store)]
        if not self._items and not self.instructions:
            raise RequestError("input is empty. Give a string or a list of items.", "input")
        functions, self._callees = read_tools(self.tools)
        instructions = "\n\n".join(filter(None, (self.instructions, _VERBOSITY.get(self.text.verbosity))))
        context = self.reasoning.context
        variables = {} if context in (None, "auto") else {"clear_thinking": context == "current_turn"}
        chat = ChatRequest(
            messages=to_messages(instructions, self._items),
            tools=functions or None,
            tool_choice=read_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=variables | self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        limit, constraint = self.max_output_tokens, self._constraint()
        return self.request(chat, sampling_defaults, max_tokens=limit, stop=self.stop, structured_outputs=constraint)

    def _earlier_items(self, store: Store) -> list[Item]:
        if not self.previous_response_id:
            return []
        if (entry := store.get(self.previous_response_id)) is None:
            message = f"Previous response with id {self.previous_response_id[:80]!r} not found. {FORGOTTEN}"
            raise RequestError(f"{message} Send the whole conversation as input.", "previous_response_id")
        return [*map(ITEM.validate_json, [*entry.input.splitlines(), *entry.output])]

    def _own_items(self, store: Store) -> list[Item]:
        items: list[Item] = []
        room = MAX_ENTRY_BYTES
        for item in self.input:
            if not isinstance(item, ItemReference):
                items.append(item)
            elif (stored := store.item(item.id)) is None:
                raise RequestError(f"Item with id {item.id[:80]!r} not found. {FORGOTTEN} Send it whole.", "input")
            elif (room := room - len(stored)) < 0:
                raise RequestError(f"The items referred to are larger than {MAX_ENTRY_BYTES >> 20} MiB.", "input")
            else:
                items.append(ITEM.validate_json(stored))
        return items

    def _constraint(self) -> StructuredOutputsParams | None:
        form = self.text.format
        if isinstance(form, SchemaFormat):
            return StructuredOutputsParams(json=form.json_schema, strict=form.strict, source="text.format")
        return StructuredOutputsParams(json_object=True, source="text.format") if form.type == "json_object" else None
