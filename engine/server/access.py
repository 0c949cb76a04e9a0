"""Who may use the server: the key, the Host header and the web origin."""

import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.server.errors import HttpError, error_response


@dataclass(frozen=True)
class Access:
    key: str | None = None
    origins: tuple[str, ...] = ()
    host: str = "localhost"  # the name that the server was told to listen on

    def check_source(self, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A web page can point its own name at 127.0.0.1, but cannot hide that name.
        if self.key is None and not self._is_local(host):
            raise HttpError(
                403,
                "The Host header names another machine. Use localhost or 127.0.0.1, or start the "
                "server with --api-key.",
            )
        own = (f"http://{host}", f"https://{host}")
        if not (origin is None or origin in own or origin in self.origins or "*" in self.origins):
            raise HttpError(
                403, "This Origin is not allowed. Start the server with --allow-origin ORIGIN."
            )

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(each.encode(), self.key.encode()) for each in offers):
            raise HttpError(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
                "'x-api-key: KEY'.",
                code="invalid_api_key",
            )

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return "@" not in host and (
                name in ("localhost", self.host.lower()) or ipaddress.ip_address(name).is_loopback
            )
        except ValueError:
            return False


class Guard:
    """Every request passes here, so a new route is closed unless it is listed as `public`."""

    def __init__(self, app: ASGIApp, access: Access, public: Collection[str]) -> None:
        self._app = app
        self._access = access
        self._public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope), self._app
        try:
            self._access.check_source(request.headers)
            if scope["path"] not in self._public:
                self._access.check_key(request.headers)
        except HttpError as error:
            answer = error_response(request, error)
        await answer(scope, receive, send)
