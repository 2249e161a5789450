"""The routes, and the handlers of those that generate nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import Request, Response

from latentserve.errors import RequestError
from latentserve.frontend.generation import GenerationRequest
from latentserve.frontend.inputs import Frontend
from latentserve.server.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from latentserve.server.openai.encoders import ChatEncoder, CompletionEncoder, error_body
from latentserve.server.request_ids import request_id
from latentserve.server.service import Api, Encoder, Json, Service

MAX_TOKENIZED = 1 << 18  # by /tokenize and /detokenize, or twice the context if that is more


def openai_api(service: Service) -> Api:
    api = Api(error_body)
    api.post("/v1/chat/completions", ChatBody, partial(_generate, service, ChatEncoder))
    api.post("/v1/completions", CompletionBody, partial(_generate, service, CompletionEncoder))
    api.post("/tokenize", TokenizeBody, partial(service.answer, _tokenize))
    api.post("/detokenize", DetokenizeBody, partial(service.answer, _detokenize))
    return api


def counting_limit(frontend: Frontend) -> int:
    """Above the context, because clients count a text in order to shorten it."""
    return max(2 * frontend.info.max_model_len, MAX_TOKENIZED)


async def _generate(service: Service, new_encoder: Callable[..., Encoder], kind: Any, request: Request) -> Response:
    def to_request(body: ChatBody | CompletionBody, sampling_defaults: Json) -> GenerationRequest:
        body.request_id = body.request_id or request_id(request.scope)  # as in vLLM, it ends the response's `id`
        return body.to_request(sampling_defaults)

    return await service.generate(to_request, new_encoder, kind, request)


def _tokenize(body: TokenizeBody, frontend: Frontend) -> Json:
    tokenizer = frontend.text.need_tokenizer("/tokenize")
    limit = counting_limit(frontend)
    if body.messages is not None and body.prompt is None:
        tokens = frontend.text.chat.prepare(body.conversation(body.messages, max_length=limit)).token_ids
    elif body.prompt is not None and body.messages is None:
        tokenizer.check_length(body.prompt, limit, "prompt")
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    return {
        "count": len(tokens),
        "max_model_len": frontend.info.max_model_len,
        "tokens": tokens,
        "token_strs": [tokenizer.token_text(token) for token in tokens] if body.return_token_strs else None,
    }


def _detokenize(body: DetokenizeBody, frontend: Frontend) -> Json:
    limit = max(2 * frontend.info.max_model_len, MAX_TOKENIZED)
    if isinstance(body.tokens, list) and len(body.tokens) > limit:
        raise RequestError(f"tokens has more than {limit} ids. Send fewer at a time.", "tokens")
    return {"prompt": frontend.text.need_tokenizer("/detokenize").decode(frontend.token_ids(body.tokens, "tokens"))}
