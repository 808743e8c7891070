"""Which LoRA adapters an engine holds, under which names and for which requests."""

from collections import Counter

from framework import InvalidRequestError
from framework.backend import Generation, unknown_name


class Adapters:
    """Names lead to digests. An adapter stays loaded while it has a name or a request."""

    def __init__(self) -> None:
        self.named: dict[str, str] = {}
        self._loaded: set[str] = set()
        self._users: dict[Generation, str] = {}
        self._uses: Counter[str] = Counter()

    def name(self, name: str, digest: str) -> None:
        self.named[name] = digest
        self._loaded.add(digest)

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
        unused = self._loaded - {*self.named.values(), *self._uses}
        self._loaded -= unused
        return unused
