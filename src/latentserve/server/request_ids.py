"""An id for every request, which its response carries in a header."""

import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ID_HEADERS = ["x-request-id", "request-id"]  # Anthropic's clients read the second
_USABLE = re.compile(r"[ -~]{1,256}")


def request_id(scope: Scope) -> str:
    """The client's own `X-Request-Id`, or a new one."""
    if "request_id" not in scope:
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        scope["request_id"] = given if _USABLE.fullmatch(given) else uuid.uuid4().hex
    return scope["request_id"]


class RequestIds:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` would pass every chunk of a stream through a queue."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), request_id(scope).encode()) for name in ID_HEADERS if scope["type"] == "http"]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *headers]
            await send(message)

        await self._app(scope, receive, send_with_id)
