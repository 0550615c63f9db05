"""ASGI middleware that restricts the studio to its own page: Host, Origin and token checks, and security headers."""

import secrets
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 4 * 1024 * 1024
_SECRET_BYTES = 24
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    """Forwards a request to `app` only if it is for `port` on loopback, is same-origin, and carries `token`.

    The token is passed in the `X-Token` header or the `token` query parameter. Files below `/static/` contain no user
    data and need no token.
    """

    def __init__(self, app: ASGIApp, port: int) -> None:
        self.token = secrets.token_urlsafe(_SECRET_BYTES)
        self._app = app
        # Browsers omit the default port from the Host header.
        self._allowed_hosts = {f"{name}:{port}".removesuffix(":80") for name in ("127.0.0.1", "localhost")}
        self._ticket: str | None = None

    def issue_ticket(self) -> str:
        """Return a single-use secret. A request with it as the `ticket` query parameter is redirected to the token.

        The browser is started with a ticket instead of the token, because other users can read a command line.
        """
        self._ticket = secrets.token_urlsafe(_SECRET_BYTES)
        return self._ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        response = self._intercept_request(Request(scope))
        handler = self._app if response is None else response
        await handler(scope, receive, send_with_security_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return a rejection or the redirect for a ticket, or None if the request may reach the application."""
        if not self._is_same_origin(request.headers):
            return PlainTextResponse(
                "The studio only accepts requests from its own page, at the address that it printed.",
                HTTPStatus.FORBIDDEN,
            )
        if self._ticket and _matches_secret(request.query_params.get("ticket", ""), self._ticket):
            self._ticket = None
            return RedirectResponse(f"/?token={self.token}")
        token = request.headers.get("x-token") or request.query_params.get("token", "")
        if not _matches_secret(token, self.token) and not request.scope["path"].startswith("/static/"):
            return PlainTextResponse(
                "Open the complete address that segsprout studio printed, including its token.", HTTPStatus.FORBIDDEN
            )
        # A chunked body declares no length, so it cannot be checked before it is read.
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return PlainTextResponse(
                f"The request body must have a Content-Length of at most {MAX_BODY_BYTES:,} bytes.",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )
        return None

    def _is_same_origin(self, headers: Headers) -> bool:
        """Check Host, against DNS rebinding, and Origin if it is present, against cross-site requests."""
        host = headers.get("host")
        return host in self._allowed_hosts and headers.get("origin") in (None, f"http://{host}")


def _matches_secret(candidate: str, secret: str) -> bool:
    """Compare in constant time."""
    return secrets.compare_digest(candidate.encode(errors="replace"), secret.encode())
