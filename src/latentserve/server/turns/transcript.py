"""Blocks gathered into the messages and tools that `text.chat` reads."""

from base64 import b64decode, b64encode
from typing import Any

from latentserve.server.service import Json

# In a tool's result. A refusal would repeat at every later turn, and the model can try another way.
LEFT_OUT = "[Content of the type {} was left out: this model reads text only.]"
_PACKED = "latentserve:"


def pack_reasoning(text: str) -> str:
    """For the opaque field that clients hand back even where they drop the text. It is encoded, not encrypted."""
    return _PACKED + b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another provider wrote."""
    try:
        return b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool = False) -> Json:
    """Templates print all of it, so it holds only what was given."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def allowed_choice(mode: str, names: list[str]) -> Json:
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named_choice, names)]}}


class Transcript:
    """Blocks are only ever added at the end, so a longer conversation's prompt begins with the shorter one's."""

    def __init__(self) -> None:
        self._messages: list[Json] = []  # with `content` and `reasoning` as lists of pieces

    @property
    def role(self) -> str | None:
        """Of the last message."""
        return self._messages[-1]["role"] if self._messages else None

    def add(self, role: str, text: str, **fields: str) -> None:
        self._messages.append({"role": role, "content": [text], **fields})

    def extend(self, separator: str, text: str) -> None:
        self._messages[-1]["content"] += separator, text

    def add_or_extend(self, role: str, separator: str, text: str) -> None:
        if self.role == role:
            self.extend(separator, text)
        else:
            self.add(role, text)

    def reply(self, text: str) -> None:
        self.add_or_extend("assistant", "", text)

    def reason(self, text: str) -> None:
        if text:
            self.reply("")
            self._messages[-1].setdefault("reasoning", []).append(text)

    def call(self, id: str, name: str, arguments: Any) -> None:
        self.reply("")
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._messages[-1].setdefault("tool_calls", []).append(call)

    def messages(self) -> list[Json]:
        return [
            message
            | {"content": "".join(message["content"])}
            | ({"reasoning": "\n".join(message["reasoning"])} if "reasoning" in message else {})
            for message in self._messages
        ]
