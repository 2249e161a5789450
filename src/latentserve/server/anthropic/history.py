"""From Anthropic's system prompt, messages and tools to those of `text.chat`."""

import re

from latentserve.errors import RequestError
from latentserve.server.anthropic.blocks import (
    AssistantMessage,
    CustomTool,
    Message,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolDefinition,
    ToolReference,
    ToolResult,
    ToolUse,
    UserMessage,
)
from latentserve.server.service import Json
from latentserve.server.turns.transcript import Transcript, function_tool, unpack_reasoning
from latentserve.text.json_input import to_json

# Claude Code begins its system prompt with a line for Anthropic's billing, which changes between requests.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_REMINDER = "<system-reminder>"


class History:
    def __init__(self, system: list[TextBlock], messages: list[Message], tools: list[CustomTool]) -> None:
        self.transcript = Transcript()
        self.tools = [*map(_declaration, (tool for tool in tools if not tool.defer_loading))]
        # Deferred tools that have been loaded. Each is described where that happened, so the prompt's start holds.
        self.loaded: dict[str, Json] = {}
        self.removed: set[str] = set()
        self._deferred = {tool.name: tool for tool in tools if tool.defer_loading}
        self._listed = {tool.name for tool in tools if not tool.defer_loading}
        for block in system:
            self._instruct(_BILLING_LINE.sub("", block.text))
        last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        for index, message in enumerate(messages):
            match message:
                case UserMessage():
                    self._user(message)
                case AssistantMessage():
                    self._assistant(message)
                case SystemMessage():
                    self._system(message, is_cleared=message.clear_at != "never" and index < last_user)

    def _user(self, message: UserMessage) -> None:
        transcript = self.transcript
        for block in sorted(message.content, key=lambda block: not isinstance(block, ToolResult)):
            if isinstance(block, ToolResult):
                transcript.add("tool", self._result(block), tool_call_id=block.tool_use_id)
            elif transcript.role == "tool" and block.text.lstrip().startswith(_REMINDER):
                transcript.extend("\n\n", block.text)  # as a new question, it would clear the turn's reasoning
            else:
                transcript.add_or_extend("user", "\n", block.text)

    def _result(self, result: ToolResult) -> str:
        parts = [
            self._load(each.tool_name) if isinstance(each, ToolReference) else each.text for each in result.content
        ]
        failed = result.is_error or result.status == "failed"  # no model's format has a flag for it
        return ("Error: " if failed else "") + "\n".join(parts)

    def _assistant(self, message: AssistantMessage) -> None:
        for block in message.content:
            match block:
                case ThinkingBlock():
                    self.transcript.reason(block.thinking or unpack_reasoning(block.signature))
                case ToolUse():
                    self.transcript.call(block.id, block.name, block.input)
                case TextBlock() if block.text:
                    self.transcript.reply(block.text)

    def _system(self, message: SystemMessage, is_cleared: bool) -> None:
        texts = []
        for block in message.content:
            if isinstance(block, TextBlock):
                texts += [] if is_cleared else [block.text]
            elif block.type == "tool_removal":
                self.removed.add(block.tool.name)
                texts.append(f"The tool {block.tool.name} is no longer available.")
            else:
                if isinstance(block.tool, ToolDefinition):
                    self._deferred[block.tool.name] = block.tool.definition
                    self.loaded.pop(block.tool.name, None)
                texts.append(self._load(block.tool.name))
        self._instruct("\n".join(texts))

    def _instruct(self, text: str) -> None:
        """A later system message joins the message before it. Claude Code sends one after every tool result.

        Several templates would move it to the top, and so change the start of the prompt at every turn.
        """
        if not text:
            return
        if self.transcript.role in (None, "system"):
            self.transcript.add_or_extend("system", "\n", text)
            return
        text = text if text.lstrip().startswith(_REMINDER) else f"{_REMINDER}\n{text}\n</system-reminder>"
        if self.transcript.role == "assistant":
            self.transcript.add("user", text)
        else:
            self.transcript.extend("\n\n", text)

    def _load(self, name: str) -> str:
        """What the model reads when the tool becomes available. Only the first time does that define it."""
        self.removed.discard(name)
        if name in self._listed or name in self.loaded:
            return f"The tool {name} is available."
        if name not in self._deferred:
            raise RequestError(f"Tool reference {name[:80]!r} not found in available tools. Add it to tools.", "tools")
        self.loaded[name] = _declaration(self._deferred[name])
        return f"<functions>\n<function>{to_json(self.loaded[name]['function'])}</function>\n</functions>"


def _declaration(tool: CustomTool) -> Json:
    description = tool.description
    if tool.input_examples:
        description = "\n".join([description or "", "Examples of its arguments:", *map(to_json, tool.input_examples)])
    return function_tool(tool.name, description, tool.input_schema, tool.strict)
