"""Request bodies, and the requests they stand for."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import FailFast, Field

from latentserve.errors import RequestError
from latentserve.frontend.generation import GenerationRequest
from latentserve.sampling_params import StructuredOutputsParams
from latentserve.server.anthropic.blocks import Message, SystemMessage, Texts, Tool, TurnConfig
from latentserve.server.anthropic.history import History
from latentserve.server.service import Json
from latentserve.server.turns.fields import Node, TurnBody, by_type
from latentserve.server.turns.transcript import allowed_choice, named_choice
from latentserve.text.chat.prompt import ChatRequest


class ThinkingConfig(Node):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class ToolChoice(Node):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputFormat(Node):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: None = None


class KeptThinking(Node):
    type: Literal["all", "thinking_turns"]
    value: int = Field(1, ge=1)


class ClearThinking(Node):
    type: Literal["clear_thinking_20251015"]
    keep: KeptThinking | Literal["all"] = KeptThinking(type="thinking_turns", value=1)


class ContextManagement(Node):
    edits: Annotated[
        list[Annotated[ClearThinking, Field(discriminator="type"), by_type("is not supported. Edit the messages")]],
        Field([], max_length=8),
    ]


class CountTokensBody(TurnBody):
    REFUSED: ClassVar = {
        "mcp_servers": "Connect to them in the client, and declare their tools.",
        "thread": "Send the whole conversation.",
        **dict.fromkeys(("container", "compaction", "fallbacks", "resumption"), "Leave it out."),
    }
    BOOKKEEPING: ClassVar = {"cache_control", "inference_geo", "speed", "diagnostics", "anthropic_version"}

    messages: Annotated[list[Message], FailFast(), Field(min_length=1)]
    system: Texts = Field([])
    tools: Annotated[list[Tool], FailFast(), Field([])]
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    context_management: ContextManagement | None = None
    max_tokens: int | None = None

    def conversation(self) -> ChatRequest:
        history = History(self.system, self.messages, self.tools)
        messages, tools = history.transcript.messages(), [*history.tools, *history.loaded.values()]
        final = messages[-1] if history.transcript.role == "assistant" else {}
        is_prefilled = bool(final.get("content")) and "tool_calls" not in final
        variables = {"thinking": self.thinking.type != "disabled"} if self.thinking else {}
        for edit in self.context_management.edits if self.context_management else ():
            variables["clear_thinking"] = False  # the edit says what is cleared, in place of the model's own rule
            if edit.keep != "all" and edit.keep.type != "all":
                _clear_reasoning(messages, edit.keep.value)
        configs = [self.output_config, *(each.output_config for each in self.messages if type(each) is SystemMessage)]
        return ChatRequest(
            messages=messages,
            tools=tools or None,
            unlisted_tools=frozenset(history.loaded),
            tool_choice=self._choice(tools, history.removed),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            chat_template_kwargs=variables | self.chat_template_kwargs,
            reasoning_effort=next((config.effort for config in reversed(configs) if config.effort), None),
        )

    def _choice(self, tools: list[Json], removed: set[str]) -> str | Json:
        if self.tool_choice.type == "tool":
            return named_choice(self.tool_choice.name)
        mode = "required" if self.tool_choice.type == "any" else self.tool_choice.type
        if mode == "none" or not (removed and tools):
            return mode
        return allowed_choice(mode, [name for tool in tools if (name := tool["function"]["name"]) not in removed])


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=0)  # 0 only fills the prefix cache
    stop_sequences: Annotated[list[str], FailFast(), Field([])]

    def to_request(self, sampling_defaults: Json) -> GenerationRequest:
        chat, constraint = self.conversation(), None
        if form := self.output_config.format or self.output_format:
            constraint = StructuredOutputsParams(json=form.json_schema, source="output_config.format")
            if chat.continue_final_message:
                message = "A prefilled reply cannot have an output format. End the messages with the user's."
                raise RequestError(message, "output_config.format")
        limits = {
            "max_tokens": self.max_tokens or 1,
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
        }
        request = self.request(
            chat, sampling_defaults, **limits, stop=self.stop_sequences, structured_outputs=constraint
        )
        return replace(request, prompt_only=not self.max_tokens)


def _clear_reasoning(messages: list[Json], kept_turns: int) -> None:
    """A turn runs from one message of the user's to the next."""
    turn_has_reasoning = False
    for message in reversed(messages):
        if message["role"] == "user":
            kept_turns, turn_has_reasoning = kept_turns - turn_has_reasoning, False
        elif kept_turns <= 0:
            message.pop("reasoning", None)
        else:
            turn_has_reasoning |= "reasoning" in message
