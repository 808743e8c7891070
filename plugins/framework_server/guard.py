"""Who may ask. With a key, whoever has it. With none, any program on this machine, but no web page."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from framework_server.failures import HttpError, error_format_for, error_response
from framework_server.options import ServerOptions


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    return (address := _address(host)) is not None and address.is_loopback


def route_path(scope: Scope) -> str:
    """The path within this app, which may be mounted inside another."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


class Guard:
    """Plain ASGI middleware, which adds nothing to the cost of a chunk."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (path := route_path(scope)) != "/health" and (refusal := self._refusal(scope)):
            app = error_response(refusal, error_format_for(path))
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> HttpError | None:
        headers, options = Headers(scope=scope), self._options
        if options.api_key is not None:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            key = options.api_key.get_secret_value().encode()
            if any(hmac.compare_digest(each.strip().encode(), key) for each in given):
                return None
            message = "the API key is missing or wrong; send Authorization: Bearer KEY, or x-api-key: KEY"
            return HttpError(401, message, "invalid_api_key")

        # `serve` refuses such an address at the start, but whoever runs the app themselves picks their own.
        local = _address((scope.get("server") or ("",))[0])
        if local is not None and not local.is_loopback and not options.no_api_key:
            return HttpError(403, "this server has no api_key, and without no_api_key it answers only on loopback")

        # A page's GET may have no Origin, but the browser still says that another site caused it.
        origin, site = headers.get("origin"), headers.get("sec-fetch-site", "none")
        if (origin is not None or site not in ("none", "same-origin")) and origin not in options.allowed_origins:
            return HttpError(403, "a web page may call this server only with --allowed-origin")

        # A site can point its own name at 127.0.0.1, and its pages then count as this server's.
        name = re.sub(r":\d*$", "", headers.get("host", "localhost").lower()).removesuffix(".")
        is_local = name == "localhost" or name.endswith(".localhost") or _address(name) is not None
        if local is not None and local.is_loopback and not is_local and name not in options.allowed_hosts:
            return HttpError(403, f"the host name {name!r:.80} needs --allowed-host, or an --api-key")
        return None
