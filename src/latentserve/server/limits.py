"""Limits on what a small body can ask for, once it is multiplied by its choices."""

from latentserve.errors import RequestError
from latentserve.frontend.client import TokenLimit
from latentserve.frontend.generation import Generation

MAX_TOKENS_IN_PROMPTS = 1 << 24  # over all choices of one request
MAX_SALT_CHARACTERS = 1 << 24  # likewise, for the engine hashes the salt of each
_IDS_PER_LOGPROB = 64  # an echoed prompt token is about so much cheaper to write


def check_choices(generation: Generation, max_logprobs: int) -> None:
    if _prompt_tokens(generation) > MAX_TOKENS_IN_PROMPTS:
        message = f"The prompts, times n, have more than {MAX_TOKENS_IN_PROMPTS} tokens. Send fewer at a time."
        raise RequestError(message, "prompt")
    if len(generation.request.cache_salt or "") * len(generation.choices) > MAX_SALT_CHARACTERS:
        message = f"cache_salt, times the choices, has more than {MAX_SALT_CHARACTERS} characters. Shorten it."
        raise RequestError(message, "cache_salt")
    if _prompt_logprobs(generation) > max_logprobs:
        raise _too_many(max_logprobs, "Ask for fewer, score fewer prompts at a time, lower n", "prompt_logprobs")


def token_limit(generation: Generation, max_logprobs: int) -> TokenLimit | None:
    """Most replies end long before `max_tokens`, so the output's logprobs are counted as they come."""
    if generation.request.stream or not (each := _per_position(generation.request.params.logprobs)):
        return None
    error = _too_many(max_logprobs, "Stream it, ask for fewer, lower n or max_tokens", "logprobs")
    return TokenLimit((max_logprobs - _prompt_logprobs(generation)) // each, error)


def reply_size(generation: Generation) -> int:
    """The work of writing a finished reply, in tokens and logprobs."""
    output = sum(len(choice.token_ids) for choice in generation.choices)
    output *= 1 + _per_position(generation.request.params.logprobs)
    return output + _prompt_logprobs(generation) + _prompt_tokens(generation) // _IDS_PER_LOGPROB


def _prompt_tokens(generation: Generation) -> int:
    return sum(len(choice.request.prompt) for choice in generation.choices)


def _prompt_logprobs(generation: Generation) -> int:
    return _prompt_tokens(generation) * _per_position(generation.request.params.prompt_logprobs)


def _per_position(asked: int | None) -> int:
    return 0 if asked is None else max(asked, 1)


def _too_many(limit: int, remedies: str, param: str) -> RequestError:
    message = f"The reply would hold more than {limit} log-probabilities. {remedies}, or raise --max-reply-logprobs."
    return RequestError(message, param)
