"""The routes."""

from dataclasses import replace
from functools import partial

from latentserve.frontend.inputs import Frontend
from latentserve.server.anthropic.bodies import CountTokensBody, MessagesBody
from latentserve.server.anthropic.encoder import MessageEncoder, error_body
from latentserve.server.openai.routes import counting_limit
from latentserve.server.service import Api, Json, Service


def anthropic_api(service: Service) -> Api:
    api = Api(error_body, "x-api-key")
    new_encoder = partial(MessageEncoder, context_length=service.frontend.info.max_model_len)
    api.post("/v1/messages", MessagesBody, partial(service.generate, MessagesBody.to_request, new_encoder))
    api.post("/v1/messages/count_tokens", CountTokensBody, partial(service.answer, _count_tokens))
    return api


def _count_tokens(body: CountTokensBody, frontend: Frontend) -> Json:
    conversation = replace(body.conversation(), max_length=counting_limit(frontend))
    return {"input_tokens": len(frontend.text.chat.prepare(conversation).token_ids)}
