"""Request bodies, and the requests they stand for. `SamplingParams` checks ranges, and `text.chat` the messages."""

import logging
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, StrictInt

from latentserve.errors import RequestError
from latentserve.frontend.generation import GenerationRequest
from latentserve.sampling_params import CONSTRAINTS, SamplingParams, StructuredOutputsParams
from latentserve.server.service import Body, Json
from latentserve.text.chat.prompt import ChatRequest

logger = logging.getLogger("latentserve")

MAX_N = 128
MAX_CHOICES = 2048  # prompts times n, in one request
_DEFAULT_COMPLETION_TOKENS = 16
# Options of OpenAI, vLLM or SGLang that would change the answer, by their remedy.
_UNSUPPORTED = {
    "Use n, and choose by the logprobs.": "best_of use_beam_search",
    "Use it with /v1/completions.": "suffix",
    "Start the server with --chat-template.": "chat_template",
    "A prompt is truncated from the left.": "truncation_side",
    "Only text is produced.": "modalities audio",
    "Use max_tokens.": "repetition_detection",
    "Use tools and tool_choice.": "functions function_call",
    "Use structured_outputs or response_format.": "guided_json guided_regex guided_choice guided_grammar "
    "guided_whitespace_pattern json_schema regex ebnf",
    "Use stop.": "stop_regex",
    "Use include_stop_str_in_output.": "no_stop_trim",
    "Use cache_salt.": "extra_key",
    "Use return_token_ids.": "return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext",
    "Use logprobs.": "logprob_token_ids return_flat_raw_output_top_logprobs sampling_logprobs_mode",
    "Send token ids as the prompt of /v1/completions.": "input_ids",
    "Reasoning always has its own field.": "separate_reasoning",
    "Leave it out.": "length_penalty verbosity moderation web_search_options documents prompt_embeds task "
    "mm_processor_kwargs logits_processors custom_logit_processor custom_params vllm_xargs watermark lora_path "
    "kv_transfer_params ec_transfer_params session_params return_hidden_states return_routed_experts "
    "return_token_offsets return_prompt_text return_assistant_tokens_mask return_meta_info return_sampling_mask "
    "return_flat_raw_sampling_mask return_cached_tokens_details return_spec_tokens_details",
}
_REMEDIES = {name: remedy for remedy, names in _UNSUPPORTED.items() for name in names.split()}
# The value that changes nothing. For the other options, that is false, zero or empty.
_NEUTRAL = {
    "best_of": 1,
    "length_penalty": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    "separate_reasoning": True,
    "truncation_side": "left",
}
# Notes for the provider's own books. They say nothing about the answer.
_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "rid"}
_BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_MAX_NOTICES = 100
_noticed: set[str] = set()


class OpenAIBody(Body):
    def check_extra(self, name: str, value: Any) -> None:
        """Gateways add fields that no API defines. vLLM lets those pass, and clients count on it."""
        if name in _REMEDIES:
            is_neutral = value == _NEUTRAL[name] if name in _NEUTRAL else not value
            if not is_neutral:
                raise RequestError(f"{name} is not supported. {_REMEDIES[name]}", name)
        elif name not in _BOOKKEEPING and name[:80] not in _noticed and len(_noticed) < _MAX_NOTICES:
            _noticed.add(name[:80])
            logger.warning("Requests carry the field %r, which is not part of the API and has no effect.", name[:80])


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(BaseModel):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="allow")  # a structural tag stands here whole
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None

    def constraint(self) -> Json:
        """Fields of `StructuredOutputsParams`."""
        if self.type == "json_schema":
            if self.json_schema is None or self.json_schema.json_schema is None:
                raise RequestError("A response_format of type json_schema needs json_schema.schema.", "response_format")
            return {"json": self.json_schema.json_schema, "strict": bool(self.json_schema.strict)}
        if self.type == "structural_tag":
            return {"structural_tag": self.model_extra, "strict": False}
        return {"json_object": True} if self.type == "json_object" else {}


class SamplingBody(OpenAIBody):
    """The sampling settings that every API takes."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None


class GenerationBody(SamplingBody):
    """A null stands for the default."""

    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    structural_tag: str | dict[str, Any] | None = None
    allowed_token_ids: SkipValidation[list[int] | None] = None
    bad_words: SkipValidation[list[str] | None] = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: int | None = None
    request_id: str | None = Field(None, max_length=256)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def request(self, source: Any, field: str | None, defaults: Json, **resolved: Any) -> GenerationRequest:
        """`field` gave max_tokens. The sampling parameters are `resolved`, then the body's, then `defaults`."""
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        given = {each.name: self.__dict__.get(each.name) for each in fields(SamplingParams)}
        given |= {"stop": None if self.stop == "" else self.stop, "structured_outputs": self.constraint(), **resolved}
        given["allowed_token_ids"] = None if self.allowed_token_ids == [] else self.allowed_token_ids
        values = {"max_tokens": None, **defaults, **{name: value for name, value in given.items() if value is not None}}
        continuous = bool(self.stream_options and self.stream_options.continuous_usage_stats)
        params, priority = SamplingParams(**values), self.priority or 0
        return GenerationRequest(source, params, self.stream, self.cache_salt, field, continuous, priority=priority)

    def constraint(self) -> StructuredOutputsParams | None:
        known, extra = [*CONSTRAINTS, "disable_any_whitespace", "strict"], self.structured_outputs or {}
        given = {name: value for name, value in extra.items() if value not in (None, False)}
        if unknown := sorted(given.keys() - set(known)):
            message = f"structured_outputs.{unknown[0]:.80} is not supported. Use one of {', '.join(known)}."
            raise RequestError(message, "structured_outputs")
        forms = {
            "response_format": self.response_format.constraint() if self.response_format else {},
            "structural_tag": {"structural_tag": self.structural_tag, "strict": False} if self.structural_tag else {},
            "structured_outputs": {kind: given[kind] for kind in CONSTRAINTS if kind in given},
        }
        sources = [name for name, form in forms.items() if form]
        if len(sources) > 1:
            raise RequestError(f"Give {sources[0]} or {sources[1]}, not both.", sources[1])
        given |= {"strict": False} if extra.get("strict") is False else {}
        return StructuredOutputsParams(**forms[sources[0]] | given, source=sources[0]) if sources else None


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(examples=["Once upon a time"])
    suffix: str | None = None
    logprobs: int | None = None
    add_special_tokens: bool = True

    def to_request(self, sampling_defaults: Json) -> GenerationRequest:
        max_tokens, field = self.max_tokens, None if self.max_tokens is None else "max_tokens"
        if max_tokens is None:
            max_tokens = max(_DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0)
        prompt_only = self.echo and max_tokens == 0
        max_tokens = 1 if prompt_only else max_tokens
        echoed = self.logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs
        request = self.request([], field, sampling_defaults, max_tokens=max_tokens, prompt_logprobs=echoed)
        if self.suffix and self.echo:
            raise RequestError("echo cannot be used with suffix.", "suffix")
        prompt, request.suffix = self.prompt, self.suffix
        if not isinstance(prompt, str | list):
            raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = list(prompt) if several else [prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"The number of prompts times n is above {MAX_CHOICES}. Send fewer at a time.", "prompt")
        return replace(request, source=prompts, add_special_tokens=self.add_special_tokens, prompt_only=prompt_only)


class Thinking(BaseModel):
    """The switch of the makers' own APIs."""

    model_config = ConfigDict(extra="forbid")
    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    budget_tokens: int | None = Field(default=None, ge=-1)
    clear_thinking: bool | None = None  # GLM's. False keeps the reasoning of earlier turns in the prompt
    keep: Literal["all"] | None = None  # Kimi's word for the same
    display: Literal["summarized", "omitted"] | None = None

    def variables(self) -> Json:
        switch = {"thinking": self.type != "disabled"} if self.type else {}
        clears = False if self.keep else self.clear_thinking
        return switch if clears is None else switch | {"clear_thinking": clears}


class ReasoningOptions(BaseModel):
    """The same in OpenRouter's form, which agents send to any server."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = Field(default=None, ge=-1)
    exclude: bool | None = None

    def variables(self) -> Json:
        thinks = True if self.enabled is None and self.max_tokens else self.enabled
        return {} if thinks is None else {"thinking": thinks}


class TemplateFields(BaseModel):
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    reasoning_effort: str | StrictInt | None = None
    thinking: Thinking = Thinking()
    reasoning: ReasoningOptions = ReasoningOptions()
    enable_thinking: bool | None = None

    def conversation(self, messages: Any, max_length: int | None = None) -> ChatRequest:
        given = self.add_generation_prompt
        switches = {"enable_thinking": self.enable_thinking} if self.enable_thinking is not None else {}
        switches |= self.reasoning.variables() | self.thinking.variables()
        return ChatRequest(
            messages=messages,
            tools=self.tools,
            add_generation_prompt=not self.continue_final_message if given is None else given,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=switches | (self.chat_template_kwargs or {}),
            reasoning_effort=self.reasoning.effort if self.reasoning_effort in (None, "") else self.reasoning_effort,
            add_special_tokens=bool(self.add_special_tokens),
            max_length=max_length,
        )


Messages = Annotated[SkipValidation[list[dict[str, Any]]], Field(examples=[[{"role": "user", "content": "Hello"}]])]


class ChatBody(GenerationBody, TemplateFields):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0)
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude and self.thinking.display != "omitted"

    def to_request(self, sampling_defaults: Json) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        max_tokens, logprobs = getattr(self, field), (self.top_logprobs or 0) if self.logprobs else None
        chat = self.conversation(self.messages)
        chat.tool_choice, chat.parallel_tool_calls = self.tool_choice, self.parallel_tool_calls
        named = None if max_tokens is None else field
        budgets = [self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens]
        budget = next((each for each in budgets if each is not None), None)
        resolved = {"max_tokens": max_tokens, "logprobs": logprobs, "thinking_token_budget": budget}
        return self.request(chat, named, sampling_defaults, **resolved)


class TokenizeBody(OpenAIBody, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False


class DetokenizeBody(OpenAIBody):
    tokens: SkipValidation[list[int]]
