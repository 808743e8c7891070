"""Which LoRA adapters an engine holds, under which names and for which requests."""

from collections import Counter
from collections.abc import Container, Mapping

from framework import InferError, InvalidRequestError
from framework.backend import Generation, unknown_name
from framework_native.kernels.runner import Runner
from framework_native.models.adapter import Adapter
from framework_native.models.entry import LowRank

_OWN = "own"


class Adapters:
    """Names lead to digests. An adapter stays loaded while it has a name or a request.

    `own` is the LoRA that is part of the model. Every request has it, with any named adapter on top."""

    def __init__(self, own: Mapping[str, LowRank]) -> None:
        self.named: dict[str, str] = {}
        self.default = _OWN if own else None  # for requests that name none
        self._own = own
        self._loaded: dict[str, Adapter | None] = {}  # kept only where an update may change what is below them
        self._users: dict[Generation, str] = {}
        self._uses: Counter[str] = Counter()

    def with_own(self, adapter: Adapter) -> Adapter:
        return adapter.on_top_of(self._own)

    def update_own(self, replaced: Container[str], new: Mapping[str, LowRank], runner: Runner) -> None:
        """After an update. A matrix that it replaced loses its LoRA."""
        kept = {module: each for module, each in self._own.items() if f"{module}.weight" not in replaced}
        if new or len(kept) < len(self._own):
            self._own = {**kept, **new}
            try:
                self.load_own(runner)
            except InferError as error:  # which would say that nothing had changed
                raise RuntimeError(f"the new weights' adapter did not load: {error}") from error

    def load_own(self, runner: Runner) -> None:
        """Also into the adapters that are on top of it."""
        for adapter in filter(None, [Adapter(_OWN, {}), *self._loaded.values()] if self.default else ()):
            runner.unload_adapter(adapter.digest)
            runner.load_adapter(self.with_own(adapter))

    def name(self, name: str, adapter: Adapter) -> None:
        self.named[name] = adapter.digest
        self._loaded[adapter.digest] = adapter if self.default else None

    def unname(self, name: str) -> None:
        self.named.pop(name, None)

    def digest(self, name: str) -> str:
        if (digest := self.named.get(name)) is None:
            raise InvalidRequestError(unknown_name("adapter", name, [*self.named]) + "; load_adapter adds one")
        return digest

    def pin(self, generation: Generation, name: str) -> str:
        self._users[generation] = digest = self.digest(name)
        self._uses[digest] += 1
        return digest

    def release(self, generation: Generation) -> None:
        if (digest := self._users.pop(generation, None)) is not None:
            self._uses -= Counter([digest])

    def take_unused(self) -> set[str]:
        unused = self._loaded.keys() - {*self.named.values(), *self._uses}
        for digest in unused:
            del self._loaded[digest]
        return unused
