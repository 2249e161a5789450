"""The routes."""

from functools import partial

from fastapi import Response
from starlette.exceptions import HTTPException

from latentserve.errors import RequestError
from latentserve.server.responses.bodies import FORGOTTEN, ResponseBody
from latentserve.server.responses.encoder import ResponseEncoder, error_body
from latentserve.server.responses.store import Store
from latentserve.server.service import Api, Service, json_response


def responses_api(service: Service) -> Api:
    api, store = Api(error_body), Store()
    to_request, new_encoder = partial(ResponseBody.to_request, store=store), partial(ResponseEncoder, store=store)
    api.post("/v1/responses", ResponseBody, partial(service.generate, to_request, new_encoder))

    @api.router.get("/v1/responses/{id}")
    async def retrieve_response(id: str, stream: str = "false") -> Response:
        if stream != "false":
            raise RequestError("A stored response cannot be streamed again. Leave stream out.", "stream")
        if (entry := store.get(id)) is None:
            raise _not_found(id)
        return Response(entry.response, media_type="application/json")

    @api.router.delete("/v1/responses/{id}")
    async def delete_response(id: str) -> Response:
        if not store.remove(id):
            raise _not_found(id)
        return json_response({"id": id, "object": "response.deleted", "deleted": True})

    return api


def _not_found(id: str) -> HTTPException:
    return HTTPException(404, f"Response with id {id[:80]!r} not found. {FORGOTTEN}")
