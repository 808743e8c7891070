"""Options given to `load_engine`."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from framework.contract.schema import StrictModel


class EngineOptions(StrictModel):
    """What every backend takes."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # a revision may look like a number
    field_noun: ClassVar[str] = "option"
    # The options that a job may change when it resumes: they decide no answer, or the engine's fingerprint has their
    # effect. A subclass names only its own.
    operational: ClassVar[tuple[str, ...]] = (
        *("on_inexact", "chat_template", "tokenizer", "revision", "max_model_len", "trust_remote_code"),
        # The usual names for reaching a server.
        *("base_url", "api_key", "api_key_env", "extra_headers", "timeout", "max_concurrency", "max_retries"),
        *("requests_per_minute", "tokens_per_minute"),
    )

    generation_config: Literal["auto", "neutral"] = "auto"
    on_inexact: Literal["warn", "error"] = "warn"
    chat_template: str | None = Field(default=None, min_length=1)  # Jinja source, or the path of a file that holds it
    tool_format: str | None = None  # how the model writes tool calls; unset reads it off the chat template

    @field_validator("chat_template", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return value.__fspath__() if hasattr(value, "__fspath__") else value

    def deciding(self) -> dict[str, Any]:
        """The options that are set to other than their defaults, and are not `operational`."""
        exempt = {name for kind in type(self).__mro__ for name in vars(kind).get("operational", ())}
        fields = type(self).model_fields
        return {
            name: value
            for name, value in self
            if name not in exempt and value != fields[name].get_default(call_default_factory=True)
        }


class LocalOptions(EngineOptions):
    """What every backend that runs the model in this process takes."""

    operational: ClassVar[tuple[str, ...]] = ("device", "dtype", "max_num_seqs", "max_num_batched_tokens")

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    revision: str | None = None
    max_model_len: int | None = Field(default=None, ge=2)
    trust_remote_code: bool = False
    tokenizer: Any = None  # a hub id, a folder or a tokenizer in memory; unset takes the model's

    @field_validator("device", "dtype", mode="before")
    @classmethod
    def _torch_object_as_name(cls, value: Any) -> Any:
        return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
