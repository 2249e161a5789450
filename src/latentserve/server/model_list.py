"""`/v1/models`, which OpenAI's and Anthropic's clients both ask for."""

from datetime import UTC, datetime

from fastapi import Request, Response

from latentserve.server.openai.encoders import error_body
from latentserve.server.service import Api, Json, Service, json_response


def is_anthropic_client(request: Request) -> bool:
    return "anthropic-version" in request.headers


def models_api(service: Service) -> Api:
    api, started = Api(error_body, "x-api-key"), datetime.now(UTC).replace(microsecond=0)

    def card(name: str, request: Request) -> Json:
        length = service.frontend.info.max_model_len
        fields = {"id": name, "object": "model", "created": int(started.timestamp()), "owned_by": "latentserve"}
        fields |= {"root": service.model, "parent": None, "max_model_len": length}
        if is_anthropic_client(request):
            fields |= {"type": "model", "display_name": name, "created_at": started, "lifecycle": "active"}
            fields |= {"max_input_tokens": length}
        return fields

    @api.router.get("/v1/models")
    async def models(request: Request) -> Response:
        names = service.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if is_anthropic_client(request) else {}
        return json_response({"object": "list", "data": [card(name, request) for name in names], **page})

    @api.router.get("/v1/models/{id:path}")  # names from the hub have a slash
    async def model(id: str, request: Request) -> Response:
        if not id:  # `/v1/models/`
            return await models(request)
        service.check_model(id)
        return json_response(card(id, request))

    return api
