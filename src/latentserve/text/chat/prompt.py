"""From a chat request to a prompt, a grammar and a parser for the reply."""

import json
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from latentserve.errors import ConfigError, RequestError
from latentserve.sampling_params import StructuredOutputsParams
from latentserve.text.chat.constraints import reply_grammar
from latentserve.text.chat.conversation import (
    Disarmer,
    Message,
    number_calls,
    read_messages,
    sort_results,
    split_reasoning,
)
from latentserve.text.chat.deepseek_prompt import DeepSeekPrompt, V4Prompt, V32Prompt, V41Prompt
from latentserve.text.chat.kimi_prompt import K3Prompt
from latentserve.text.chat.kimi_tools import declare_tools
from latentserve.text.chat.reply import Reasoning, ReplyParser, ReplyShape
from latentserve.text.chat.switches import check_effort, checked_variables, with_all_switches, with_defaults
from latentserve.text.chat.template import ChatTemplate, read_override, read_templates
from latentserve.text.generation_config import read_model_config
from latentserve.text.grammar.constraint import Constraint
from latentserve.text.json_input import clean_json, parse_json
from latentserve.text.tokenizer.markers import BREAK, DSML, END_THINK, OPEN, SEAM, THINK, Channels
from latentserve.text.tokenizer.stops import StopStrings
from latentserve.text.tokenizer.vocabulary import Tokenizer
from latentserve.text.tools.base import ToolFormat
from latentserve.text.tools.declarations import ToolChoice, read_tool_choice, read_tools
from latentserve.text.tools.formats import HERMES, KIMI_K3, TOOL_FORMATS, detect_tool_format

# vLLM's names. All but kimi_k3 mean the same two tags.
REASONING_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"),
    *("glm45", "glm47", "kimi_k2", "kimi_k3", "ling3", "qwen3"),
)
_KEPT_GRAMMARS = 16
# Follows a message that is to be continued. No input holds a lone surrogate, and the space shows whether it is trimmed.
_CUT = "\ud801 "


@dataclass
class ChatRequest:
    """`messages`, `tools` and `tool_choice` are OpenAI's JSON, not yet checked."""

    messages: Any
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | int | None = None
    add_special_tokens: bool = False
    chat_template: str | None = None  # Jinja source, from a trusted caller
    max_length: int | None = None  # a prompt of far more tokens is refused before all of it is tokenised
    unlisted_tools: frozenset[str] = frozenset()  # of `tools`, by name: the messages describe these themselves


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    constraint: Constraint
    shape: ReplyShape

    def new_parser(self, stops: StopStrings | None = None) -> ReplyParser:
        return ReplyParser(self.shape, stops)


@dataclass(frozen=True)
class _Dialect:
    renderer: ChatTemplate | DeepSeekPrompt | K3Prompt
    tool_format: ToolFormat
    reasons: bool


class Chat:
    """One model's chat format. Safe to share between threads."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        *,
        template_folder: Path | None = None,
        part_separator: str | None = None,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        overrides: dict[str, Any] | None = None,
        default_variables: dict[str, Any] | None = None,
    ) -> None:
        """`chat_template` is a path or Jinja source. `overrides` replace keys of config.json."""
        for flag, name, known in [
            ("tool-call-parser", tool_call_parser, tuple(TOOL_FORMATS)),
            ("reasoning-parser", reasoning_parser, REASONING_PARSERS),
        ]:
            if name and name not in known:
                raise ConfigError(f"Unknown --{flag} {name!r}. Leave it out, or use one of {', '.join(known)}.")
        self._tokenizer = tokenizer
        config = read_model_config(folder, overrides)
        self._takes_effort_numbers = config.get("model_type") == "deepseek_v41"
        try:
            self._default_variables = with_all_switches(checked_variables(default_variables))
            check_effort(self._default_variables, self._takes_effort_numbers)
        except RequestError as error:
            raise ConfigError(f"In --default-chat-template-kwargs, {error}") from None
        self._disarmer = Disarmer(tokenizer)
        self._grammars: dict[str, tuple[Constraint, ToolChoice]] = {}  # the most recently used last
        self._lock = threading.Lock()
        self._forced_format = KIMI_K3 if reasoning_parser == "kimi_k3" else TOOL_FORMATS.get(tool_call_parser or "")
        self._forced_separator = part_separator
        self._forced_reasoning = bool(reasoning_parser)
        self._sorts_tool_keys = config.get("model_type") == "kimi_linear"  # as its tokenizer class does
        sources = (
            {"default": read_override(chat_template)} if chat_template else read_templates(template_folder or folder)
        )
        # V3.2-Exp has V3.2's model type, but V3.1's template and vocabulary.
        has_markup = DSML in tokenizer.added or OPEN in tokenizer.added
        built_in = _built_in_prompt(config) if not sources or (has_markup and not chat_template) else None
        names = {tool_call_parser, reasoning_parser, "kimi_k3" if isinstance(built_in, K3Prompt) else None} - {None, ""}
        if "kimi_k3" in names and (len(names) > 1 or isinstance(built_in, DeepSeekPrompt)):
            raise ConfigError(
                "kimi_k3 is the parser of Kimi K3 alone, for both its reasoning and its calls. "
                "Leave --tool-call-parser and --reasoning-parser out."
            )
        if built_in:
            self._dialects = {"default": _Dialect(built_in, self._forced_format or built_in.tool_format, True)}
        else:
            self._dialects = {name: self._template_dialect(source) for name, source in sources.items()}

    def prepare(self, request: ChatRequest) -> ChatPrompt:
        """Blocks for as long as tokenising takes."""
        definitions = clean_json(request.tools, "tools")
        tools = read_tools(definitions)
        dialect = self._dialect(request, bool(tools))
        # A model that never learned the format does not know when to stop, and would repeat its call.
        untrained = bool(tools) and dialect.tool_format is HERMES and not dialect.renderer.shows_tools
        choice = read_tool_choice(request.tool_choice, tools, request.parallel_tool_calls and not untrained)
        messages = read_messages(request.messages, self._forced_separator or dialect.renderer.part_separator)
        # Tools that may not be called stay in the model's own prompt, so that its cached prefix holds.
        shows_tools = bool(choice.tools or (tools and dialect.renderer.shows_tools))
        form, markers = dialect.tool_format, self._tokenizer.markers
        listed = [tool for tool in definitions or () if tool["function"]["name"] not in request.unlisted_tools]
        variables = self._variables(request) | (_options(request, bool(tools)) if form is KIMI_K3 else {})
        text = self._render(dialect, messages, listed if shows_tools and listed else None, variables, request)
        plain_text = text.replace(BREAK, "").replace(SEAM, "")
        if request.max_length is not None:
            self._tokenizer.check_length(plain_text, request.max_length, "messages")
        shape = ReplyShape(
            _reasoning(text, messages, request, form.channels) if dialect.reasons else "none",
            form,
            choice,
            structured=request.structured_outputs is not None,
            # To a model that has no format of its own, such markup is only text.
            quotes_markup=(form is HERMES and form.opener not in markers) or _quotes_markup(messages, form),
            earlier_calls=sum(len(message.get("tool_calls", ())) for message in messages),
            has_tools=shows_tools,
            element_ids=self._tokenizer.element_ids if form is KIMI_K3 else (),
        )
        constraint = Constraint()
        if shows_tools or shape.structured:
            constraint, choice = self._grammar(shape, request.structured_outputs)
        token_ids = self._tokenizer.encode_chat(text, request.add_special_tokens)
        return ChatPrompt(plain_text, token_ids, constraint, replace(shape, tool_choice=choice))

    def _grammar(self, shape: ReplyShape, params: StructuredOutputsParams | None) -> tuple[Constraint, ToolChoice]:
        """An agent sends the same tools at every turn, and writing the grammar of a hundred takes 50 ms."""
        key = repr((replace(shape, earlier_calls=0), params))
        grammar = self._grammars.get(key) or reply_grammar(shape, params, self._tokenizer.markers)
        with self._lock:
            self._grammars.pop(key, None)
            self._grammars[key] = grammar
            if len(self._grammars) > _KEPT_GRAMMARS:
                del self._grammars[next(iter(self._grammars))]
        return grammar

    def _template_dialect(self, source: str) -> _Dialect:
        form = self._forced_format or detect_tool_format(source, self._tokenizer.added)
        reasons = self._forced_reasoning or END_THINK in self._tokenizer.added or THINK in source or END_THINK in source
        return _Dialect(ChatTemplate(source, self._tokenizer.named, form), form, reasons or form is KIMI_K3)

    def _dialect(self, request: ChatRequest, has_tools: bool) -> _Dialect:
        if request.chat_template:
            try:
                return self._template_dialect(request.chat_template)
            except ConfigError as error:
                raise RequestError(str(error), "chat_template") from None
        dialect = self._dialects.get("tool_use" if has_tools and "tool_use" in self._dialects else "default")
        if dialect is None:
            raise RequestError(
                "This model has no chat template. Give one with --chat-template, or use completions.", "messages"
            )
        return dialect

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        """For the template."""
        if request.add_generation_prompt and request.continue_final_message:
            raise RequestError(
                "'continue_final_message' needs 'add_generation_prompt' to be false.", "continue_final_message"
            )
        variables = checked_variables(request.chat_template_kwargs)
        if request.reasoning_effort is not None:
            variables["reasoning_effort"] = request.reasoning_effort
        check_effort(variables, self._takes_effort_numbers)
        cue = {"add_generation_prompt": request.add_generation_prompt}
        return with_defaults(variables, self._default_variables) | cue

    def _render(
        self, dialect: _Dialect, messages: list[Message], tools: Any, variables: dict[str, Any], request: ChatRequest
    ) -> str:
        """The prompt, with a BREAK in each marker that is to stay text."""
        if dialect.tool_format.numbered:
            number_calls(messages, dialect.tool_format)
        else:
            messages = sort_results(messages)
        if tools and (self._sorts_tool_keys or dialect.renderer.sorts_tool_keys):
            tools = json.loads(json.dumps(tools, sort_keys=True))
        if tools and dialect.renderer.sorts_tool_keys:
            variables = {"tools_ts_str": declare_tools(tools)} | variables
        finished, channels = len(messages) - request.continue_final_message, dialect.tool_format.channels
        if dialect.reasons:
            messages = [
                *(split_reasoning(each, not channels.answer) for each in messages[:finished]),
                *messages[finished:],
            ]
        takes_markers = dialect.renderer.takes_typed_markers
        messages = [self._disarmer.message(each, takes_markers or i == finished) for i, each in enumerate(messages)]
        tools, variables, final = self._disarmer.value(tools), self._disarmer.value(variables), messages[-1]
        if request.continue_final_message and dialect.reasons and finished and _opens_reasoning(final):
            # Most templates would close an empty block first, and the message would open a second.
            cue = with_all_switches({"thinking": True, "add_generation_prompt": True})
            text = dialect.renderer.render(messages[:-1], tools, variables | cue)
            start = text.rpartition(channels.think)[0] if text.rstrip().endswith(channels.think) else text
            content = final["content"].removeprefix(THINK).replace(END_THINK, channels.end_think + channels.answer, 1)
            return start + channels.think + content
        if request.continue_final_message:
            final["content"] += _CUT
        text = dialect.renderer.render(messages, tools, variables)
        if not request.continue_final_message:
            return text
        before, cut, after = text.rpartition(_CUT[0])
        if not cut or cut in before:
            raise RequestError(
                "The chat template does not show the final message once, so it cannot be continued.",
                "continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()


def _built_in_prompt(config: dict[str, Any]) -> DeepSeekPrompt | K3Prompt | None:
    match config.get("model_type"):
        case "deepseek_v32":
            return V32Prompt()
        case "deepseek_v4":
            return V4Prompt(config)
        case "deepseek_v41":
            return V41Prompt(config)
        case "kimi_k3" | "kimi_k31" as model_type:
            return K3Prompt(knows_medium=model_type == "kimi_k31")
    return None


def _opens_reasoning(message: Message) -> bool:
    return message["role"] == "assistant" and message["content"].startswith(THINK)


def _quotes_markup(messages: list[Message], form: ToolFormat) -> bool:
    texts = [message["content"] for message in messages if message["role"] != "assistant"]
    return any(sign in text for sign in form.signs for text in texts)


def _options(request: ChatRequest, has_tools: bool) -> dict[str, Any]:
    """The variables by which Kimi K3 is told what the grammar will hold it to. `structured_outputs` stays unseen."""
    options = {"tool_choice": request.tool_choice} if has_tools and isinstance(request.tool_choice, str) else {}
    if (params := request.structured_outputs) is None or params.source == "structured_outputs":
        return options
    kind, value = params.constraint
    if kind == "json":
        schema = parse_json(value, params.source) if isinstance(value, str) else clean_json(value, params.source)
        return options | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    return options | {"response_format": {"type": kind}}


def _reasoning(prompt: str, messages: list[Message], request: ChatRequest, channels: Channels) -> Reasoning:
    """Where the prompt leaves the model."""
    if request.continue_final_message:
        final = messages[-1]["content"]
        if final.strip():
            shown = prompt if channels.answer else final  # in elements, a typed tag may have stayed text
            return "open" if shown.rfind(channels.think) > shown.rfind(channels.end_think) else "none"
    end = prompt.rstrip()
    return (
        "open" if end.endswith(channels.think) else "none" if end.endswith(channels.answer or END_THINK) else "optional"
    )
