"""What a caller asks of an embedding model, a classifier or a reranker, and gets back. See docs/embeddings.md."""

from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, model_validator

from framework.contract.requests import MAX_SALT_LENGTH, RequestLike
from framework.contract.schema import StrictModel

PoolingTask: TypeAlias = Literal["embed", "classify", "rerank"]
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PoolingInput: TypeAlias = RequestLike | tuple[str, str]


class PoolingConfig(StrictModel):
    field_noun: ClassVar[str] = "option"

    task: PoolingTask
    truncate: bool = False  # cuts an input to the context, where it would be refused
    cache_salt: str | None = Field(default=None, min_length=1, max_length=MAX_SALT_LENGTH, repr=False)
    prompt_name: str | None = None  # one of the checkpoint's prompts, which goes before each text
    prompt: str | None = None  # the text to put there instead
    dimensions: int | None = Field(default=None, ge=1)  # how many of an embedding's first numbers to keep
    normalize: bool | None = None  # whether embeddings have length 1; unset follows the checkpoint

    @model_validator(mode="after")
    def _options_fit_task(self) -> Self:
        if self.prompt is not None and self.prompt_name is not None:
            raise ValueError("give at most one of prompt and prompt_name")
        for name in ("prompt_name", "prompt", "dimensions", "normalize") if self.task != "embed" else ():
            if getattr(self, name) is not None:
                raise ValueError(f"{name} applies only to embeddings")
        return self


class Pooled(NamedTuple):
    """What a model makes of one input."""

    values: Any  # a float32 NumPy array: an embedding, logits by label or by token and label, or one relevance score
    prompt_tokens: int
    cached_tokens: int = 0


class RankedDocument(NamedTuple):
    index: int  # type: ignore[assignment]  # its place among the documents, by the name that every rerank API uses
    score: float
    document: str


def is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(each, str) for each in value)
