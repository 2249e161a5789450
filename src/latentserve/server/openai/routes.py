"""The routes, and the handlers of those that generate nothing."""

import time
from functools import partial

from fastapi import Response

from latentserve.errors import RequestError
from latentserve.frontend.inputs import Frontend
from latentserve.server.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from latentserve.server.openai.encoders import ChatEncoder, CompletionEncoder, error_body
from latentserve.server.service import Api, Json, Service, json_response

MAX_TOKENIZED = 1 << 18  # by /tokenize, or twice the context if that is more


def openai_api(service: Service) -> Api:
    api, started = Api(error_body), int(time.time())
    api.post("/v1/chat/completions", ChatBody, partial(service.generate, ChatBody.to_request, ChatEncoder))
    api.post("/v1/completions", CompletionBody, partial(service.generate, CompletionBody.to_request, CompletionEncoder))
    api.post("/tokenize", TokenizeBody, partial(service.answer, _tokenize))
    api.post("/detokenize", DetokenizeBody, partial(service.answer, _detokenize))

    @api.router.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "latentserve", "root": service.model, "parent": None}
        cards = [{"id": name, **card, "max_model_len": service.frontend.info.max_model_len} for name in service.names]
        return json_response({"object": "list", "data": cards})

    return api


def _tokenize(body: TokenizeBody, frontend: Frontend) -> Json:
    tokenizer = frontend.text.need_tokenizer("/tokenize")
    limit = max(2 * frontend.info.max_model_len, MAX_TOKENIZED)  # clients count a text in order to shorten it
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
    return {"prompt": frontend.text.need_tokenizer("/detokenize").decode(frontend.token_ids(body.tokens, "tokens"))}
