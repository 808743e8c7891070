"""What the operator decides. No message here quotes the key."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError

from framework import InvalidRequestError
from framework.backend import unknown_name
from framework_server import defaults

_NAME = r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])"
_PORT = r"(:[0-9]{1,5})?"


def _shaped(pattern: str, example: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value.lower()):
            raise ValueError(f"expected something like {example}, not {value!r:.80}")
        return value.lower()

    return AfterValidator(check)


def _key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key is printable ASCII with no spaces, and is not empty")
    return key


def _folder(path: Path) -> Path:
    if not path.expanduser().is_dir():
        raise ValueError(f"{str(path)!r:.200} is not a folder")
    return path.expanduser().resolve()


def _without_vllms_suffix(mode: Any) -> Any:
    return mode.removesuffix("_logprobs") if isinstance(mode, str) else mode


_Seconds = Annotated[float, Field(gt=0, le=1e9)]
_Name = Annotated[str, Field(min_length=1)]


class ServerOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    api_key: Annotated[SecretStr, AfterValidator(_key)] | None = None
    no_api_key: bool = False  # whether other machines may call with no key
    served_model_name: _Name | None = None
    adapters: tuple[_Name, ...] = ()  # of those that the engine has loaded
    image_dirs: tuple[Annotated[Path, AfterValidator(_folder)], ...] = ()
    image_hosts: tuple[Annotated[str, _shaped(_NAME + _PORT, "example.com or example.com:8080")], ...] = ()
    allowed_hosts: tuple[Annotated[str, _shaped(_NAME, "example.com")], ...] = ()
    allowed_origins: tuple[Annotated[str, _shaped(rf"[a-z-]+://{_NAME}{_PORT}", "http://localhost:3000")], ...] = ()
    # for requests that name none
    logprobs_mode: Annotated[Literal["raw", "tempered", "processed"], BeforeValidator(_without_vllms_suffix)] = "raw"
    enable_training_routes: bool = False
    weights_dirs: tuple[Annotated[Path, AfterValidator(_folder)], ...] = ()  # where those routes may read
    max_body_bytes: int = Field(default=defaults.MAX_BODY_BYTES, ge=1)
    max_reply_bytes: int = Field(default=defaults.MAX_REPLY_BYTES, ge=1)
    max_store_bytes: int = Field(default=defaults.MAX_STORE_BYTES, ge=0)
    max_n: int = Field(default=defaults.MAX_N, ge=1)
    max_images: int = Field(default=defaults.MAX_IMAGES, ge=0)
    max_queue: int = Field(default=defaults.MAX_QUEUE, ge=1)
    request_timeout: _Seconds = defaults.REQUEST_TIMEOUT
    stall_timeout: _Seconds = defaults.STALL_TIMEOUT

    @property
    def serves_other_machines(self) -> bool:
        return self.api_key is not None or self.no_api_key

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        for name in given.keys() - cls.model_fields.keys():
            raise InvalidRequestError(unknown_name("server option", name, cls.model_fields))
        try:
            options = cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            message = problem["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
            raise InvalidRequestError(f"{problem['loc'][0]}: {message[0].lower()}{message[1:]}") from None
        if options.enable_training_routes and options.api_key is None:
            raise InvalidRequestError("the training routes replace the model's weights, so they need an API key")
        if options.weights_dirs and not options.enable_training_routes:
            raise InvalidRequestError("a weights folder is only for the training routes; enable them too")
        return options
