"""A prompt as `LLM` and `AsyncLLM` take it. Names are vLLM's."""

from typing import Any, NotRequired, TypedDict

from latentserve.errors import RequestError
from latentserve.frontend.generation import Prompt
from latentserve.frontend.inputs import Frontend


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only passed on to the result
    cache_salt: NotRequired[str]


PromptSource = str | list[int] | TextPrompt | TokensPrompt | dict[str, Any]


def read_prompt(frontend: Frontend, source: Any) -> Prompt:
    if not isinstance(source, dict):
        return frontend.prompt(source)
    if unknown := {key for key, value in source.items() if value is not None} - TokensPrompt.__annotations__.keys():
        raise RequestError(f"A prompt takes the keys prompt, prompt_token_ids and cache_salt, not {unknown}.")
    if source.get("prompt_token_ids") is not None:
        token_ids = frontend.token_ids(source["prompt_token_ids"], "prompt_token_ids")
        return Prompt(token_ids, source.get("prompt"), source.get("cache_salt"), in_vocabulary=True)
    return frontend.prompt(source.get("prompt", ""), source.get("cache_salt"))
