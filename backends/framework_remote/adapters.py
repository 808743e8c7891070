"""LoRA adapters that a server loads while it runs."""

import functools
import uuid
from typing import NamedTuple
from urllib.parse import urlencode

from framework import InferError, InvalidRequestError, LoadError, UnsupportedError
from framework.backend import unknown_name
from framework_remote.endpoint import Endpoint
from framework_remote.failures import ForbiddenError, NoSuchRouteError, TransientError, UnreachableError
from framework_remote.server_info import OWN_KIND
from framework_remote.training_routes import FLAG
from framework_remote.transport import Transport
from framework_remote.uploads import Upload

# Where each kind of server has the routes, and what it must have been started with.
_ROUTES = {
    "vllm": ("/v1", "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
    "sglang": ("", "--enable-lora"),
    OWN_KIND: ("/v1", FLAG),
}


class _Loaded(NamedTuple):
    served_name: str
    source: str


class Adapters:
    """Each load gets a new name on the server, which would otherwise reuse what it cached under the old weights."""

    def __init__(self, transport: Transport, kind: str) -> None:
        self._transport = transport
        self._kind = kind
        self.loaded: dict[str, _Loaded] = {}

    def served_name(self, name: str | None) -> str | None:
        return self.loaded[name].served_name if name in self.loaded else name

    async def load(self, name: str, source: str, upload: Upload | None = None) -> None:
        self._require_routes()
        new = _Loaded(f"{name}-{uuid.uuid4().hex[:12]}", source)
        try:
            await self._post("load", upload, lora_name=new.served_name, **({} if upload else {"lora_path": source}))
        except InferError:
            await self._drop(new)  # from the servers that did take it
            raise
        old, self.loaded = self.loaded.get(name), self.loaded | {name: new}
        if old is not None:
            await self._drop(old)

    async def unload(self, name: str) -> None:
        """Only what this engine loaded, since others may be using the rest."""
        self._require_routes()
        if name not in self.loaded:
            raise InvalidRequestError(unknown_name("adapter", name, self.loaded))
        await self._post("unload", lora_name=self.loaded[name].served_name)
        self.loaded = {key: value for key, value in self.loaded.items() if key != name}

    async def unload_all(self) -> None:
        for each in self.loaded.values():
            await self._drop(each)

    def _require_routes(self) -> None:
        if self._kind not in _ROUTES:
            raise UnsupportedError(f"a {self._kind} server has no way to load adapters while it runs")

    async def _drop(self, adapter: _Loaded) -> None:
        body = {"lora_name": adapter.served_name}
        await self._transport.try_everywhere(functools.partial(self._ask, "unload", None, body))

    async def _post(self, action: str, upload: Upload | None = None, **body: str) -> None:
        await self._transport.run_everywhere(functools.partial(self._ask, action, upload, body))

    async def _ask(self, action: str, upload: Upload | None, body: dict[str, str], endpoint: Endpoint) -> None:
        prefix, flags = _ROUTES[self._kind]
        url = f"{endpoint.root}{prefix}/{action}_lora_adapter"
        if upload is not None:  # a retry may find that the first attempt arrived
            url += f"?{urlencode(body | {'load_inplace': 'true'})}"
        try:
            await endpoint.fetch(url, upload or body, parse=False)
        except UnreachableError:
            raise
        # vLLM answers 500 to a bad adapter.
        except (NoSuchRouteError, ForbiddenError, TransientError, InvalidRequestError) as error:
            if isinstance(error, NoSuchRouteError) and body["lora_name"] not in str(error):
                raise UnsupportedError(f"{endpoint.url} loads adapters only if started with {flags}") from None
            raise LoadError(f"cannot {action} the adapter: {error}") from None
