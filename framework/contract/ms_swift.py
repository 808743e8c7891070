"""ms-swift's spellings, so that a script written for its engines runs on these. docs/porting.md lists them.

Each class is a base of the one that offers its names.
"""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.reports import EngineInfo

IMAGE_TAG = "<image>"  # in a message's text, the place of one of the request's images
CONFIG_ALIASES = {"structured_outputs_regex": "regex"}  # fields of RequestConfig, and the ones that they stand for


def without_media(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields, less those that ms-swift's rows have, mostly empty."""
    media = ("audios", "videos", "objects")
    for name in filter(fields.get, media):
        raise UnsupportedError(f"no backend takes {name}")
    return {name: value for name, value in fields.items() if name not in media}


def without_adapter_request(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `infer`, less one that ms-swift's scripts pass as None."""
    if keywords.get("adapter_request") is not None:
        raise UnsupportedError("for adapter_request, use load_adapter(name, path) and InferRequest.adapter")
    return {name: value for name, value in keywords.items() if name != "adapter_request"}


class EngineNames(ABC):
    """The properties are cached so that a subclass may assign to them."""

    info: EngineInfo
    strict = True  # false makes `return_exceptions` the default of `infer`

    @property
    @abstractmethod
    def model_text(self) -> Any: ...

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A copy: a tokenizer keeps the truncation of its last call, which could reach another thread's prompt."""
        return copy.deepcopy(self.model_text.tokenizer) if self.model_text else None

    @functools.cached_property
    def model_name(self) -> str:
        return self.info.model

    @functools.cached_property
    def max_model_len(self) -> int:
        return self.info.max_model_len


class RequestNames:
    @staticmethod
    def remove_response(messages: list[dict[str, Any]]) -> Any:
        """Takes the assistant's message off the end of `messages`, if one is there, and returns its content."""
        return messages.pop().get("content") if messages and messages[-1]["role"] == "assistant" else None


class DictAccess:
    """For a pydantic model that stands where ms-swift returns a dict, as it does for logprobs."""

    def __contains__(self, key: str) -> bool:
        return key in self.__dict__ or key in (getattr(self, "model_extra", None) or ())

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return getattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self else default


class MetricStates:
    _states: Mapping[str, Callable[[], Any]] = {}

    def add_state(self, name: str, default: Any = None, default_factory: Callable[[], Any] | None = None) -> None:
        """Sets an attribute that `reset` restores."""
        if default is not None and default_factory is not None:
            raise InvalidRequestError("give at most one of default and default_factory")
        make = default_factory or functools.partial(copy.deepcopy, default)
        self._states = {**self._states, name: make}
        setattr(self, name, make())

    def reset(self) -> None:
        """Forgets every update."""
        for name, make in self._states.items():
            setattr(self, name, make())
