"""Request bodies. Ranges are checked by `SamplingParams`, and messages and tools by `text.chat`."""

from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from latentserve.errors import RequestError
from latentserve.sampling_params import SamplingParams, StructuredOutputsParams
from latentserve.server.extra_fields import check_extra
from latentserve.server.settings import MAX_JSON_BRACKETS, MAX_JSON_DEPTH, MAX_N


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(BaseModel):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def constraint(self) -> StructuredOutputsParams | None:
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.json_schema is None:
            raise RequestError("A response_format of type json_schema needs json_schema.schema.", "response_format")
        return StructuredOutputsParams(json=self.json_schema.json_schema)


class GenerationBody(Body):
    """A null stands for the default."""

    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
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
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    request_id: str | None = Field(None, max_length=256)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling_params(self, defaults: dict[str, Any], **resolved: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        given = {field.name: self.__dict__.get(field.name) for field in fields(SamplingParams)}
        given |= {"stop": None if self.stop == "" else self.stop, "structured_outputs": self.constraint(), **resolved}
        values = {"max_tokens": None, **defaults, **{name: value for name, value in given.items() if value is not None}}
        return SamplingParams(**values)

    def constraint(self) -> StructuredOutputsParams | None:
        from_format = self.response_format.constraint() if self.response_format else None
        given = {name: value for name, value in (self.structured_outputs or {}).items() if value not in (None, False)}
        if not given:
            return from_format
        if from_format is not None:
            raise RequestError("Give response_format or structured_outputs, not both.", "structured_outputs")
        known = [field.name for field in fields(StructuredOutputsParams)]
        if unknown := sorted(given.keys() - set(known)):
            message = f"structured_outputs.{unknown[0]:.80} is not supported. Use one of {', '.join(known)}."
            raise RequestError(message, "structured_outputs")
        return StructuredOutputsParams(**given)


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(examples=["Once upon a time"])
    logprobs: int | None = None
    add_special_tokens: bool = True


class Thinking(BaseModel):
    """The switch of the makers' own APIs."""

    model_config = ConfigDict(extra="forbid")
    type: Literal["enabled", "disabled"]


class TemplateFields(BaseModel):
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    thinking: Thinking | None = None

    def template_fields(self) -> dict[str, Any]:
        generation_prompt = self.add_generation_prompt
        switch = {"thinking": self.thinking.type == "enabled"} if self.thinking else {}
        return {
            "tools": self.tools,
            "add_generation_prompt": not self.continue_final_message
            if generation_prompt is None
            else generation_prompt,
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": switch | (self.chat_template_kwargs or {}),
            "add_special_tokens": bool(self.add_special_tokens),
        }


Messages = Annotated[SkipValidation[list[dict[str, Any]]], Field(examples=[[{"role": "user", "content": "Hello"}]])]


class ChatBody(GenerationBody, TemplateFields):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0)
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True


class TokenizeBody(Body, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: SkipValidation[list[int]]


Parsed = TypeVar("Parsed", bound=Body)


def parse_body(kind: type[Parsed], raw: bytes) -> Parsed:
    given = {name: value for name, value in _load_json(raw).items() if value is not None}
    try:
        body = kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:200]
        raise RequestError(f"{param}: {first['msg']}.", param) from None
    for name, value in (body.model_extra or {}).items():
        check_extra(name, value)
    return body


def _load_json(raw: bytes) -> dict[str, Any]:
    # Parsing holds the GIL, and millions of tiny lists would hold it for seconds.
    if raw.count(b"[") + raw.count(b"{") > MAX_JSON_BRACKETS:
        raise RequestError(f"The body has more than {MAX_JSON_BRACKETS} opening brackets. Send less at a time.")
    too_deep = RequestError(f"The body's JSON is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it.")
    try:
        document = msgspec.json.decode(raw)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError("The body must be a JSON object.")
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if type(node) is dict else node for node in level)
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return document
    raise too_deep
