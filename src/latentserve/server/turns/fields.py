"""The parts from which both APIs' bodies are declared."""

from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

from latentserve.errors import RequestError
from latentserve.frontend.generation import GenerationRequest
from latentserve.sampling_params import SamplingParams
from latentserve.server.openai.bodies import ChatBody, SamplingBody
from latentserve.server.service import Json
from latentserve.text.chat.prompt import ChatRequest


class Node(BaseModel):
    """An object inside a body. A null stands for the default. Other keys, such as `cache_control`, are dropped."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def by_type(refusal: str, default: str | None = None) -> WrapValidator:
    """For a union that `type` decides. `refusal` follows the name of a type that it lacks."""

    def validate(value: Any, handler: Any) -> Any:
        if default and isinstance(value, dict) and value.get("type") is None:
            value = value | {"type": default}
        try:
            return handler(value)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            if first["loc"] or first["type"] != "union_tag_invalid":
                raise
        raise PydanticCustomError("type", "The type {kind} " + refusal, {"kind": f"{value['type']!r:.80}"})

    return WrapValidator(validate)


def or_string(full_form: Any, key: str, **rest: str) -> BeforeValidator:
    """For a list that may be given as a string, which is then the `key` of its one member."""
    return BeforeValidator(
        lambda value: [{**rest, key: value}] if isinstance(value, str) else value,
        json_schema_input_type=str | full_form,
    )


class TurnBody(SamplingBody):
    """The extras of chat completions that make sense in either API. The others are refused."""

    REFUSED: ClassVar[dict[str, str]] = {}  # the API's own options that need a hosted service, with the remedy
    BOOKKEEPING: ClassVar[set[str]] = set()  # its fields that say nothing about the answer

    stream: bool = False
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    thinking_token_budget: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    chat_template_kwargs: dict[str, Any] = Field({})

    def check_extra(self, name: str, value: Any) -> None:
        if name in self.BOOKKEEPING:
            return
        if name not in self.REFUSED and name not in ChatBody.model_fields:
            super().check_extra(name, value)
        elif value:
            remedy = self.REFUSED.get(name, "It belongs to /v1/chat/completions.")
            raise RequestError(f"{name} is not supported here. {remedy}", name)

    def request(self, chat: ChatRequest, defaults: Json, **resolved: Any) -> GenerationRequest:
        """Agents ask for the same number of tokens however full the context is, so the output is cut where it ends."""
        names = TurnBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        given = [*((name, getattr(self, name)) for name in names), *resolved.items()]
        values = {"max_tokens": None, **defaults, **{name: value for name, value in given if value is not None}}
        return GenerationRequest(chat, SamplingParams(**values), self.stream, self.cache_salt, priority=self.priority)
