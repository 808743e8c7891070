"""The routes by which a trainer steers this project's server. Each call goes to every server in turn."""

from typing import Any
from urllib.parse import urlencode

from framework import EngineError, UnsupportedError
from framework_remote.endpoint import Endpoint
from framework_remote.failures import NoSuchRouteError
from framework_remote.transport import Transport

FLAG = "--enable-training-routes"


class TrainingRoutes:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.weight_version: int | None = None  # after this engine's last update

    async def post(self, path: str, **query: object) -> None:
        await self._everywhere(path, {}, query, parse=False)

    async def is_in_state(self, state: str) -> bool:
        """`is_paused` or `is_sleeping`, on any server. One without the routes can be neither."""
        try:
            return any(reply[state] for reply in await self._everywhere(state, None, {}))
        except UnsupportedError:
            return False

    async def require(self) -> None:
        """Before an upload, which a server would refuse by hanging up."""
        await self._everywhere("is_paused", None, {})

    async def update_weights(self, body: Any, running: str) -> int:
        replies: list[Any] = []
        try:
            await self._everywhere("update_weights", body, {"running": running}, replies=replies)
        except Exception as error:
            if replies:
                raise EngineError(f"only the first {len(replies)} of the servers took the weights: {error}") from None
            raise
        self.weight_version = version = max(int(reply["weight_version"]) for reply in replies)
        return version

    async def _everywhere(
        self, path: str, body: Any, query: dict[str, object], *, parse: bool = True, replies: list[Any] | None = None
    ) -> list[Any]:
        found = [] if replies is None else replies

        async def ask(endpoint: Endpoint) -> None:
            url = f"{endpoint.root}/{path}?{urlencode(query)}".removesuffix("?")
            try:
                found.append(await endpoint.fetch(url, body, parse=parse))
            except NoSuchRouteError:
                raise UnsupportedError(f"{endpoint.url} takes a trainer's calls only if started with {FLAG}") from None

        await self._transport.run_everywhere(ask)
        return found
