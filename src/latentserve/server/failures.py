"""Errors in OpenAI's shape."""

import logging
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from latentserve.errors import EngineError, RequestError

logger = logging.getLogger("latentserve")

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
ANSWERED = (RequestError, EngineError, HTTPException, ClientDisconnect)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_body(error: Exception) -> dict[str, Any]:
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestError() | ClientDisconnect():
            status, message = 400, str(error)
        case EngineError():
            status, message = 503, str(error)
        case _:
            logger.error("A request failed.", exc_info=error)
            status, message = 500, "The server failed on this request. Its log has the details."
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    kind, param = _TYPES.get(status, "BadRequestError"), getattr(error, "param", None)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> Response:
    body = error_body(error)
    response = json_response(body, body["error"]["code"])
    response.headers.update(getattr(error, "headers", None) or {})
    return response
