"""Who may call: with a token, whoever has it, and without one, programs on this machine but not web pages."""

import base64
import binascii
import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

TOKEN_VARIABLE = "SHARDFIT_TOKEN"
# Probes send no token, and name the machine by any address.
_OPEN_PATHS = ("/health", "/ready")


class Access:
    """Middleware that refuses callers. For the open routes, it leaves `is_trusted` in the request's state."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._digest = _digest(token.encode()) if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse an HTTP request that may not pass, unless it is a health probe, and note whether it is trusted."""
        if scope["type"] == "http":
            refusal = self._refusal(scope["method"], Headers(scope=scope))
            if refusal and scope["path"] not in _OPEN_PATHS:
                return await refusal(scope, receive, send)
            scope.setdefault("state", {})["is_trusted"] = refusal is None
        return await self._app(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> Response | None:
        """Return the response that refuses a request, or None if it may pass.

        A POST from another site's page is always refused. If the server has a token, the request must send it. If not,
        its Host header must name this machine's loopback.
        """
        # A page cannot read the answer from another site, but its rows would count as drift.
        if method == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return JSONResponse({"detail": "Pages of other sites may not call this endpoint."}, 403)
        if self._digest:
            if hmac.compare_digest(_digest(_token_in(headers.get("authorization", ""))), self._digest):
                return None
            detail = "Send the token in the header `Authorization: Bearer TOKEN`. In a browser, it is the password."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": 'Basic realm="shardfit", Bearer'})
        # A page can make its own name lead to loopback, but cannot change the name that the browser sends.
        if _names_loopback(headers.get("host", "")):
            return None
        detail = f"The Host header is not localhost. To be called by another name, start with {TOKEN_VARIABLE} set."
        return JSONResponse({"detail": detail}, 403)


def _digest(token: bytes) -> bytes:
    """Hash a token. Digests have one length, so comparing them does not tell the token's."""
    return hashlib.sha256(token).digest()


def _token_in(header: str) -> bytes:
    """Take the token from an Authorization header: the bearer token, or the basic password."""
    scheme, _, given = header.encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return given.strip()
    if scheme.lower() != b"basic":
        return b""
    try:
        return base64.b64decode(given).partition(b":")[2]
    except binascii.Error:
        return b""


def _names_loopback(host: str) -> bool:
    """Whether a Host header names this machine, as localhost or by a loopback address, with or without a port."""
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
