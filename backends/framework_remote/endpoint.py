"""One server: its pool of connections, its key, and single requests to it."""

import asyncio
import contextlib
import ipaddress
import json
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

import httpx2

from framework import EngineError, InferError
from framework.backend import one_line
from framework_remote.failures import (
    ForbiddenError,
    NoSuchRouteError,
    TransientError,
    UnreachableError,
    error_for,
    message_in,
    retry_after_in,
    status_in,
)
from framework_remote.options import RemoteOptions
from framework_remote.uploads import Upload

MAX_REPLY_BYTES = 256 << 20

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 4  # uvicorn and llama.cpp close an idle connection after 5
_LONGEST_QUOTE = 400
_SHORTEST_SECRET = 4  # hiding a header value such as "1" would only garble messages


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Endpoint:
    def __init__(self, url: str, options: RemoteOptions) -> None:
        parsed = httpx2.URL(url)
        self.url = url
        self.host = parsed.host
        self.root = url.removesuffix("/v1")  # where a server's own routes are
        self.api = f"{url}/v1" if parsed.path == "/" else url  # where OpenAI's are
        self._timeout = options.timeout
        self._cache: dict[str, Any] = {}
        self._asking = asyncio.Lock()
        self._connections: weakref.WeakSet[Any] = weakref.WeakSet()
        # Awaited with the time of sending, before a reply on a new connection is read: the server may have restarted.
        self.on_new_connection: Callable[[float], Awaitable[None]] | None = None

        headers = httpx2.Headers({name: value.get_secret_value() for name, value in options.extra_headers.items()})
        given = [*headers.values(), *([key.get_secret_value()] if (key := options.key_for(url)) else [])]
        for name, value in options.headers_for(key).items():
            headers.setdefault(name, value)
        secrets = {part for value in given for part in (value, value.split()[-1])}
        self._secrets = sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)
        # The transport bounds the requests in flight, so none waits for a connection while its clock runs.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS)
        self._client = httpx2.AsyncClient(
            headers=headers,
            limits=limits,
            timeout=httpx2.Timeout(None, connect=min(_CONNECT_SECONDS, options.timeout / 2)),
            follow_redirects=False,  # a redirect would take the prompt and extra headers to another host
            # Naming a transport turns off the environment's proxies, which must not see a local server's key.
            transport=httpx2.AsyncHTTPTransport(limits=limits) if _is_loopback(parsed.host) else None,
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def cached(self, name: str, find: Callable[["Endpoint"], Awaitable[Any]]) -> Any:
        """Something about this server that is found out once, however many requests need it."""
        if name not in self._cache:
            async with self._asking:
                if name not in self._cache:
                    self._cache[name] = await find(self)
        return self._cache[name]

    def clear_cache(self) -> None:
        self._cache.clear()

    def quote(self, text: object) -> str:
        """A server's words, fit for an error: one printable line, with no key in it."""
        line = self.redact(str(text))[:_LONGEST_QUOTE]
        return "".join(character for character in " ".join(line.split()) if character.isprintable())

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

    async def fetch(self, url: str, body: Any = None, *, parse: bool = True) -> Any:
        """A GET, or with `body` a POST, and its whole reply."""
        async with contextlib.aclosing(await self._send(url, body)) as response:
            data = await self._read(response)
        return self._parsed(data, is_json="json" in response.headers.get("content-type", "")) if parse else data

    async def fetch_if_served(self, url: str, body: Any = None) -> Any:
        """None where the route is missing, as it is on older servers and behind many gateways."""
        try:
            return await self.fetch(url, body)
        except (NoSuchRouteError, ForbiddenError):
            return None

    async def replies(self, url: str, body: Any, *, stream: bool) -> AsyncGenerator[Any]:
        """A stream's events, or the one whole reply. Closing this hangs up, which tells the server to stop."""
        async with contextlib.aclosing(await self._send(url, body, generates=True)) as response:
            kind = response.headers.get("content-type", "")
            if not (stream and "text/event-stream" in kind):
                yield self._parsed(await self._read(response), is_json="json" in kind)
                return
            events = aiter(httpx2.EventSource(response, max_event_size=MAX_REPLY_BYTES))
            while True:
                with self._explaining():
                    async with asyncio.timeout(self._timeout):  # for an event, so keep-alive comments do not reset it
                        event = await anext(events, None)
                if event is None:
                    return
                if event.data and event.data != "[DONE]":
                    yield self._parsed(event.data, is_json=True)

    async def _send(self, url: str, body: Any, *, generates: bool = False) -> httpx2.Response:
        if isinstance(body, Upload):
            request = self._client.build_request("POST", url, content=body.parts(), headers=body.headers)
        else:
            request = self._client.build_request("GET" if body is None else "POST", url, json=body)
        sent = time.monotonic()
        with self._explaining():
            async with asyncio.timeout(self._timeout):
                response = await self._client.send(request, stream=True)
        try:
            connection = response.extensions["network_stream"]
            if generates and self.on_new_connection and connection not in self._connections:
                await self.on_new_connection(sent)
                self._connections.add(connection)
            if not response.is_success:
                raise self._refusal(response, (await self._read(response)).decode(errors="replace"))
        except BaseException:
            await response.aclose()
            raise
        return response

    async def _read(self, response: httpx2.Response) -> bytes:
        data = bytearray()
        with self._explaining():
            async with asyncio.timeout(self._timeout):
                async for part in response.aiter_bytes():
                    data += part
                    if len(data) > MAX_REPLY_BYTES:
                        raise EngineError(f"{self.url} sent a reply of more than {MAX_REPLY_BYTES >> 20} MiB")
        return bytes(data)

    def _refusal(self, response: httpx2.Response, text: str) -> InferError:
        reply: Any = text
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(text)
        said = "a redirect, which is not followed" if response.is_redirect else self.quote(message_in(reply))
        message = f"{response.url} answered {response.status_code}: {said or self.quote(response.reason_phrase)}"
        return error_for(response.status_code, message, reply, retry_after_in(response.headers))

    def _parsed(self, data: str | bytes, *, is_json: bool) -> Any:
        try:
            reply = json.loads(data)
        except (ValueError, RecursionError):
            text = data if isinstance(data, str) else data.decode(errors="replace")
            kind = TransientError if is_json else NoSuchRouteError  # cut short, or some web page
            raise kind(f"{self.url} sent a reply that is not JSON: {self.quote(text)[:80]}") from None
        if (status := status_in(reply)) is not None:
            raise error_for(status, f"{self.url} reported an error: {self.quote(message_in(reply))}", reply)
        return reply

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            kind = EngineError if "CERTIFICATE_VERIFY_FAILED" in str(error) else UnreachableError
            raise kind(f"cannot reach {self.url} ({self._cause(error)})") from None
        except TimeoutError:
            raise TransientError(f"{self.url} was silent for {self._timeout:g} s (the timeout option)") from None
        except httpx2.RequestError as error:
            raise TransientError(f"the connection to {self.url} broke ({self._cause(error)})") from None

    def _cause(self, error: Exception) -> str:
        return self.quote(f"{type(error).__name__}: {error}" if str(error) else one_line(error))
