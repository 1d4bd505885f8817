"""Who may ask, and what the browser may do with the answer."""

from __future__ import annotations

import re
import secrets

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)  # a tunnel has any port
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        b"base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class Guard:
    """The token is in each URL, since a cookie would go to every port of this machine."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        refusal = self._refusal(Request(scope))
        app = PlainTextResponse(refusal, 403) if refusal else self._app
        query, scope["query_string"] = scope["query_string"], b""  # which uvicorn would log
        await app({**scope, "query_string": query}, receive, with_headers)

    def _refusal(self, request: Request) -> str | None:
        headers, host = request.headers, request.headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return "This page answers only as 127.0.0.1 or localhost."
        is_own = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        is_own = is_own and headers.get("origin") in (None, f"http://{host}")
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        if not (is_own or is_link):  # a notebook links to the page
            return "This page takes no requests from other sites."
        given = request.query_params.get("token", "").strip()
        if not secrets.compare_digest(given.encode(), self._token.encode()):
            return "Open the whole address that was printed when the page started, with its token."
        return None
