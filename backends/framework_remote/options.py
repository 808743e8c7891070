"""The options of every backend that speaks to a server. No message here quotes a value that could be a key."""

import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, TypeAlias

import httpx2
from pydantic import Field, SecretStr, field_validator, model_validator

from framework import InvalidRequestError
from framework.backend import EngineOptions

ServerKind: TypeAlias = Literal["generic", "openai", "llama.cpp", "vllm", "ollama", "lmdeploy", "framework-infer"]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]+")
_OWN_HEADERS = ("host", "content-length", "content-type", "transfer-encoding", "connection")


def _checked_url(value: object) -> str:
    try:
        url = httpx2.URL(value.strip() if isinstance(value, str) else "")
    except httpx2.InvalidURL:
        raise ValueError("it is not a valid URL") from None
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65536:
        raise ValueError("expected a URL such as http://localhost:8000, or a list of them")
    if url.userinfo or url.query or url.fragment:
        raise ValueError("a URL gets logged, so it may hold no password or query; use api_key or extra_headers")
    return str(url).rstrip("/")


def _secret(value: object) -> SecretStr:
    text = value.get_secret_value() if isinstance(value, SecretStr) else value
    if isinstance(text, bool) or not isinstance(text, str | int) or not _HEADER_VALUE.fullmatch(str(text).strip()):
        raise ValueError("a value must be one line of printable ASCII")
    return SecretStr(str(text).strip())


def _origin(url: str) -> tuple[str, str, int | None]:
    parsed = httpx2.URL(url)
    return parsed.scheme, parsed.host, parsed.port


class RemoteOptions(EngineOptions):
    base_url: list[str] = Field(default_factory=list, min_length=1, max_length=256)
    api_key: SecretStr | dict[str, SecretStr] | None = None  # one for all, or one for each URL
    api_key_env: str | None = None
    extra_headers: dict[str, SecretStr] = Field(default_factory=dict)
    timeout: float = Field(default=600, gt=0, le=1e6)
    max_concurrency: int = Field(default=64, ge=1, le=4096)
    max_retries: int = Field(default=5, ge=0, le=100)
    requests_per_minute: float | None = Field(default=None, gt=0)
    tokens_per_minute: float | None = Field(default=None, gt=0)
    tokenizer: Any = None  # as for a local backend; False leaves templates and tokenising to the server
    revision: str | None = None
    max_model_len: int | None = Field(default=None, ge=2)
    trust_remote_code: bool = False

    @field_validator("base_url", mode="before")
    @classmethod
    def _urls(cls, value: Any) -> list[str]:
        """An empty list is refused: it must not stand for the default, which sends prompts to OpenAI."""
        return list(dict.fromkeys(map(_checked_url, value if isinstance(value, list | tuple) else [value])))

    @field_validator("api_key", mode="before")
    @classmethod
    def _keys(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {_checked_url(url): _secret(key) for url, key in value.items()}
        return _secret(value)

    @field_validator("extra_headers", mode="before")
    @classmethod
    def _headers(cls, value: Any) -> Any:
        if not isinstance(value, Mapping) or not all(_HEADER_NAME.fullmatch(str(name)) for name in value):
            raise ValueError("expected a dict whose keys are header names")
        for name in value:
            if str(name).lower() in _OWN_HEADERS:
                raise ValueError(f"{name} is set by the transport")
        return {str(name): _secret(text) for name, text in value.items()}

    @model_validator(mode="after")
    def _one_source_of_keys(self) -> Self:
        in_headers = any(name.lower() == "authorization" for name in self.extra_headers)
        if sum([self.api_key is not None, self.api_key_env is not None, in_headers]) > 1:
            raise ValueError("give only one of api_key, api_key_env and an Authorization header")
        if isinstance(self.api_key, dict) and (strays := self.api_key.keys() - set(self.urls())):
            raise ValueError(f"api_key has a key for {min(strays)}, which is not a base_url")
        return self

    def urls(self) -> list[str]:
        if not self.base_url:
            raise InvalidRequestError("this backend needs base_url, such as http://localhost:8000")
        return self.base_url

    def key_for(self, url: str) -> SecretStr | None:
        if self.api_key_env is not None:
            return _key_in(self.api_key_env)
        return self.api_key.get(url) if isinstance(self.api_key, dict) else self.api_key

    def headers_for(self, key: SecretStr | None) -> dict[str, str]:
        """The API's own headers. `extra_headers` replace those of the same name."""
        return {"authorization": f"Bearer {key.get_secret_value()}"} if key else {}


class HostedOptions(RemoteOptions):
    """For an API that has a default address, and environment variables for another address and for the key."""

    default_url: ClassVar[str]
    url_variable: ClassVar[str]
    key_variable: ClassVar[str]

    def urls(self) -> list[str]:
        return self.base_url or [self._environment_url()]

    def key_for(self, url: str) -> SecretStr | None:
        """The environment's key belongs to the environment's URL, or else to the default one, and goes nowhere else."""
        given = self.api_key is not None or self.api_key_env is not None
        if given or not os.environ.get(self.key_variable) or _origin(url) != _origin(self._environment_url()):
            return super().key_for(url)
        return _key_in(self.key_variable)

    def _environment_url(self) -> str:
        try:
            return _checked_url(os.environ.get(self.url_variable) or self.default_url)
        except ValueError as error:
            raise InvalidRequestError(f"{self.url_variable}: {error}") from None


class OpenAIOptions(HostedOptions):
    default_url = "https://api.openai.com/v1"
    url_variable = "OPENAI_BASE_URL"
    key_variable = "OPENAI_API_KEY"

    server: ServerKind | Literal["auto"] = "auto"
    api: Literal["auto", "chat", "responses"] = "auto"


class AnthropicOptions(HostedOptions):
    default_url = "https://api.anthropic.com"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variable = "ANTHROPIC_API_KEY"

    def headers_for(self, key: SecretStr | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key.get_secret_value()} if key else {})}


def _key_in(variable: str) -> SecretStr:
    try:
        return _secret(os.environ.get(variable))
    except ValueError:
        # The name is not quoted, since the usual slip is to pass the key in its place.
        raise InvalidRequestError("the key's environment variable is unset, or not one line of ASCII") from None
