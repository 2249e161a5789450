"""The prompts of DeepSeek V3.2, V4 and V4.1, which are published without a chat template."""

from abc import ABC, abstractmethod
from itertools import groupby
from typing import Any

from latentserve.errors import RequestError
from latentserve.text.chat import deepseek_wording as wording
from latentserve.text.chat.conversation import Message, calls_of
from latentserve.text.json_input import to_json
from latentserve.text.tokenizer.markers import END_THINK, THINK
from latentserve.text.tools.base import ToolFormat
from latentserve.text.tools.formats import DEEPSEEK_V4, DEEPSEEK_V32, DEEPSEEK_V41

_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_SYSTEM, _USER, _ASSISTANT = "<｜System｜>", "<｜User｜>", "<｜Assistant｜>"
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")
# V4.1's. DeepSeek gives no number for `minimal` and `medium`, which take the next one up.
_EFFORT_NUMBERS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}


class DeepSeekPrompt(ABC):
    """Stands in for a `ChatTemplate`."""

    part_separator = "\n"
    shows_tools = True
    sorts_tool_keys = False
    takes_typed_markers = True
    tool_format: ToolFormat
    _tools_wording: str
    _default_mode: str

    def render(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> str:
        messages = _with_tools(_developers_as_system(messages), tools)
        thinking = variables.get("thinking_mode", self._default_mode) == "thinking"
        return _BOS + self._render(messages, variables, thinking)

    @abstractmethod
    def _render(self, messages: list[Message], variables: dict[str, Any], thinking: bool) -> str: ...

    def _tools(self, message: Message) -> str:
        if not message.get("tools"):
            return ""
        listing = "\n".join(to_json(tool["function"]) for tool in message["tools"])
        return "\n\n" + self._tools_wording.format(tools=listing)

    def _reply(self, message: Message, with_reasoning: bool) -> str:
        reasoning = message.get("reasoning", "") + END_THINK if with_reasoning else ""
        calls = self.tool_format.write(calls_of(message)) if "tool_calls" in message else ""
        return reasoning + message["content"] + calls + _EOS


class V32Prompt(DeepSeekPrompt):
    """Tool results continue the assistant's turn. Reasoning is kept from the last question on."""

    tool_format = DEEPSEEK_V32
    _tools_wording = wording.V32_TOOLS
    _default_mode = "chat"

    def _render(self, messages: list[Message], variables: dict[str, Any], thinking: bool) -> str:
        first_kept = 0 if variables.get("drop_thinking") is False else _last_index(messages, ("user", "developer"))
        pieces = []
        for index, message in enumerate(messages):
            role, content, following = message["role"], message["content"], _following(messages, index, variables)
            thinks = thinking and index >= first_kept
            if role == "system":
                pieces.append(content + self._tools(message))
            elif role == "assistant":
                pieces.append(self._reply(message, thinks))
            elif role == "tool":
                if index == 0 or messages[index - 1]["role"] != "tool":
                    pieces.append("\n\n<function_results>")
                pieces.append(
                    f"\n<result>{content}</result>" + ("" if following == "tool" else "\n</function_results>")
                )
            elif role == "latest_reminder":
                raise RequestError("This model has no role 'latest_reminder'. Use 'system'.", "messages")
            else:
                if role == "developer":
                    content = f"{self._tools(message)}\n\n# The user's message is: {content}"
                pieces.append(_USER + content)
            # DeepSeek's encoder also cues between two questions.
            if following == "assistant" or (following in ("user", "developer") and role not in ("system", "assistant")):
                pieces.append(("\n\n" if role == "tool" else _ASSISTANT) + (THINK if thinks else END_THINK))
        return "".join(pieces)


class V4Prompt(DeepSeekPrompt):
    """Tool results are part of a user's turn. With tools, all reasoning is kept."""

    tool_format = DEEPSEEK_V4
    _tools_wording = wording.V4_TOOLS
    _default_mode = "thinking"
    _system = ""

    def __init__(self, config: dict[str, Any]) -> None:
        # The release of 31 July, known by its drafter's keys, moved the first wording down a level.
        if any(key.startswith("dspark_") for key in config):
            self._efforts = {"high": wording.EFFORT_ABSOLUTE} | dict.fromkeys(("xhigh", "max"), wording.EFFORT_BEYOND)
        else:
            self._efforts = dict.fromkeys(("xhigh", "max"), wording.EFFORT_ABSOLUTE)

    def _render(self, messages: list[Message], variables: dict[str, Any], thinking: bool) -> str:
        turns = _merge_user_turns(messages)
        keeps_all = any(turn.get("tools") for turn in turns) and variables.get("clear_thinking") is not True
        keeps_all |= variables.get("drop_thinking") is False
        first_kept = 0 if keeps_all else self._last_question(turns)
        pieces = [self._effort(variables.get("reasoning_effort")) if thinking else ""]
        for index, turn in enumerate(turns):
            thinks = thinking and index >= first_kept
            if turn["role"] == "assistant":
                pieces.append(self._reply(turn, thinks and not (index and "task" in turns[index - 1])))
            else:
                system = "" if thinking and index == 0 else self._system  # the effort has opened the first
                start = {"system": system, "latest_reminder": "<｜latest_reminder｜>"}.get(turn["role"], _USER)
                pieces.append(start + turn["content"] + self._tools(turn))
            if _following(turns, index, variables) == "assistant":
                pieces.append(_cue(turn, thinking if "task" in turn else thinks))
        return "".join(pieces)

    def _effort(self, effort: Any) -> str:
        return self._efforts.get(effort, "")

    def _last_question(self, turns: list[Message]) -> int:
        return _last_index(turns, ("user", "developer"))


class V41Prompt(V4Prompt):
    """System text has a marker, the effort is a number, and tool results alone do not begin a new turn."""

    part_separator = "\n\n"
    takes_typed_markers = False
    tool_format = DEEPSEEK_V41
    _tools_wording = wording.V41_TOOLS
    _system = _SYSTEM

    def _effort(self, effort: Any) -> str:
        number = effort if isinstance(effort, int) else _EFFORT_NUMBERS.get(effort, _EFFORT_NUMBERS["high"])
        return _SYSTEM + wording.V41_EFFORT.format(number)

    def _last_question(self, turns: list[Message]) -> int:
        asks = [turn["role"] in ("user", "developer", "system") and not turn.get("only_results") for turn in turns]
        return max((index for index, is_question in enumerate(asks) if is_question), default=0)


def _following(messages: list[Message], index: int, variables: dict[str, Any]) -> str | None:
    """Whose turn is next. An assistant's turn gets its cue whatever comes before it."""
    if index + 1 < len(messages):
        return messages[index + 1]["role"]
    return "assistant" if variables["add_generation_prompt"] else None


def _cue(turn: Message, thinks: bool) -> str:
    """What hands the turn to the model. A `task` asks for one of V4's short answers, such as a title."""
    cue = _ASSISTANT + (THINK if thinks else END_THINK)
    if (task := turn.get("task")) is None:
        return cue
    if task not in _TASKS:
        raise RequestError(f"A message's 'task' must be one of {', '.join(_TASKS)}.", "messages")
    return f"{cue if task == 'action' else ''}<｜{task}｜>"


def _merge_user_turns(messages: list[Message]) -> list[Message]:
    turns = []
    for from_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if from_user:
            blocks = [
                f"<tool_result>{m['content']}</tool_result>" if m["role"] == "tool" else m["content"] for m in run
            ]
            only_results = all(message["role"] == "tool" for message in run)
            run = [run[-1] | {"role": "user", "content": "\n\n".join(blocks), "only_results": only_results}]
        turns += run
    return turns


def _last_index(messages: list[Message], roles: tuple[str, ...]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] in roles), default=0)


def _developers_as_system(messages: list[Message]) -> list[Message]:
    """To DeepSeek a developer asks the question. Before a user's turn it is what OpenAI means: a system prompt."""
    last_user = _last_index(messages, ("user",))
    return [
        message | {"role": "system"} if message["role"] == "developer" and index < last_user else message
        for index, message in enumerate(messages)
    ]


def _with_tools(messages: list[Message], tools: list[Any] | None) -> list[Message]:
    if not tools:
        return messages
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return [messages[0] | {"tools": tools}, *messages[1:]]
