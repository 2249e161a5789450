"""Jinja chat templates, rendered in a sandbox as transformers renders them."""

import json
import os
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from latentserve.checkpoint.files import read_text
from latentserve.errors import ConfigError, RequestError
from latentserve.text.chat import deepseek_wording as wording
from latentserve.text.chat.conversation import Message, calls_of
from latentserve.text.json_input import to_json
from latentserve.text.tokenizer.vocabulary import read_optional_json
from latentserve.text.tools.base import ToolFormat
from latentserve.text.tools.formats import DEEPSEEK_V31, HERMES


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's tokens for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def read_templates(folder: Path) -> dict[str, str]:
    """The checkpoint's templates by name. Of these, "default" and "tool_use" are used."""
    if (folder / "chat_template.jinja").is_file():
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        return {name: read_text(folder / file) for name, file in files.items() if (folder / file).is_file()}
    path = folder / "tokenizer_config.json"
    entries = read_optional_json(path).get("chat_template") or []
    if not isinstance(entries, list):
        entries = [{"name": "default", "template": entries}]
    if not all(isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in entries):
        raise ConfigError(f"'chat_template' in {path} must be a string, or a list of names and templates.")
    return {str(entry.get("name")): entry["template"] for entry in entries}


def read_override(path_or_source: str) -> str:
    # Unlike Path.is_file, this is false for a name that is too long to be a path.
    if os.path.isfile(path_or_source):
        return read_text(Path(path_or_source))
    if "{" not in path_or_source:
        raise ConfigError(f"The chat template {path_or_source!r} is neither a file nor Jinja. Check the path.")
    return path_or_source


class ChatTemplate:
    """Templates differ in what they can show. Trial renderings find that out, and the rest is written into content."""

    takes_typed_markers = True  # the reply's markers act as tokens in a system prompt or an earlier reply

    def __init__(self, source: str, named_tokens: dict[str, str], tool_format: ToolFormat) -> None:
        if not source.strip():
            raise ConfigError("The chat template is empty. Download it again, or give another with --chat-template.")
        try:
            self._template = _ENVIRONMENT.from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ConfigError(
                f"The chat template is not valid Jinja: {error} (line {getattr(error, 'lineno', 1)}). "
                "Correct it, or give another with --chat-template."
            ) from None
        self.sorts_tool_keys = "tools_ts_str" in source  # Kimi K2.5's, whose tokenizer class also writes that variable
        self._source = source
        self._named_tokens = named_tokens
        self._format = tool_format

    def render(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> str:
        if any(message["role"] == "latest_reminder" for message in messages) and "latest_reminder" not in self._source:
            raise RequestError("This model has no role 'latest_reminder'. Use 'system'.", "messages")
        messages = [self._adapt(message) for message in messages]
        if tools and not self.shows_tools:
            messages = _with_tools_described(messages, tools, self._format)
        try:
            return self._render(messages, tools, variables) + self._missing_cue(messages, variables)
        except Exception as error:  # a template is a program, and may fail in any way
            cause = str(error).encode(errors="ignore").decode()[:300]
            raise RequestError(f"The chat template refused these messages: {cause}", "messages") from None

    def _render(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> str:
        return self._template.render(
            {**self._named_tokens, "documents": None, **variables}, messages=messages, tools=tools
        )

    def _missing_cue(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """V3.1's template hands the turn to the model only after a user's message."""
        last = next((message["role"] for message in reversed(messages) if message["role"] != "system"), "system")
        if last not in ("assistant", "system") or not variables["add_generation_prompt"]:
            return ""

        def cue_after(*roles: str) -> str:
            talk = [{"role": role, "content": "a"} for role in roles]
            cued, plain = (self._trial(talk, None, variables | {"add_generation_prompt": on}) for on in (True, False))
            return cued[len(plain) :] if cued.startswith(plain) else cued

        return "" if cue_after(*(("user", last) if last == "assistant" else (last,))) else cue_after("user")

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and "developer" not in self._source:
            return message | {"role": "system"}
        if message["role"] == "tool" and not self._shows_results:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if "tool_calls" not in message or self._shows_calls:
            return message
        if self._shows_calls_as_strings:
            return _with_string_arguments(message)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": message["content"] + self._format.write(calls_of(message))}

    def _trial(self, messages: list[Message], tools: list[Any] | None = None, variables: Any = None) -> str:
        try:
            return self._render(messages, tools, variables or {"add_generation_prompt": True})
        except Exception:  # the template does not take this form of input
            return ""

    @cached_property
    def part_separator(self) -> str:
        """Templates that read parts put nothing between them. For the others vLLM joins them with a newline."""
        parts = [{"type": "text", "text": "trial_"}, {"type": "text", "text": "parts"}]
        return "" if "trial_parts" in self._trial([{"role": "user", "content": parts}]) else "\n"

    @cached_property
    def shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": "trial_tool", "description": "", "parameters": parameters}}
        return "trial_tool" in self._trial([{"role": "user", "content": "a"}], [tool])

    @cached_property
    def _shows_results(self) -> bool:
        """A template that prints any role as it comes has no place for results either."""
        if "'tool'" not in self._source and '"tool"' not in self._source and "tool_call" not in self._source:
            return False
        trials = (_TRIAL_ROUNDS, [_with_string_arguments(message) for message in _TRIAL_ROUNDS])
        return any("trial_result" in self._trial(messages) for messages in trials)

    @cached_property
    def _shows_calls(self) -> bool:
        return self._keeps_every_call(self._trial(_TRIAL_ROUNDS))

    @cached_property
    def _shows_calls_as_strings(self) -> bool:
        return self._keeps_every_call(self._trial([_with_string_arguments(message) for message in _TRIAL_ROUNDS]))

    def _keeps_every_call(self, text: str) -> bool:
        """V3's template drops calls that follow content, and R1's does not open a second round of them."""
        opened = self._format is HERMES or text.count(self._format.opener) >= 2
        return opened and text.count("trial_value") == 2 and "'trial_value'" not in text


_TRIAL_CALL = {"id": "trial0000", "type": "function", "function": {"name": "f", "arguments": {"x": "trial_value"}}}
_TRIAL_ROUND: list[Message] = [
    {"role": "assistant", "content": "b", "tool_calls": [_TRIAL_CALL]},
    {"role": "tool", "content": "trial_result", "tool_call_id": "trial0000"},
]
_TRIAL_ROUNDS: list[Message] = [{"role": "user", "content": "a"}, *_TRIAL_ROUND, *_TRIAL_ROUND]


def _with_string_arguments(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _describe_tools(tools: list[Any], form: ToolFormat) -> str:
    if form is DEEPSEEK_V31:
        entries = [
            wording.V31_TOOL.format(
                name=function["name"],
                description=function.get("description") or "",
                parameters=to_json(function.get("parameters") or {}),
            )
            for function in (tool["function"] for tool in tools)
        ]
        return wording.V31_TOOLS.format(tools="".join(entries))
    listing = "\n".join(to_json(tool["function"]) for tool in tools)
    example = form.write([("TOOL_NAME", {"ARGUMENT": "VALUE"})]).strip()
    return (
        f"## Tools\n\nYou can call these tools. The parameters of each are given as a JSON schema.\n\n{listing}\n\n"
        f"To call a tool, write exactly this form, then wait for the result:\n\n{example}\n\n"
        "If no tool is needed, answer directly."
    )


def _with_tools_described(messages: list[Message], tools: list[Any], form: ToolFormat) -> list[Message]:
    """At the end of the system prompt. V3.1's model card has the blank line even after an empty one."""
    text, count = _describe_tools(tools, form), len([*takewhile(lambda message: message["role"] == "system", messages)])
    if not count:
        return [{"role": "system", "content": f"\n\n{text}" if form is DEEPSEEK_V31 else text}, *messages]
    last = messages[count - 1]
    return [*messages[: count - 1], last | {"content": f"{last['content']}\n\n{text}"}, *messages[count:]]
