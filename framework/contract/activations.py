"""Reading and changing the residual stream. See docs/activations.md."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, StrictInt, model_validator

from framework.contract.schema import StrictModel

MAX_STEERING = 256


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _indices(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return (value,) if isinstance(value, int) else value


def _embeddings(value: Any) -> Any:
    """A float32 array that nobody can write to, so that copies of a request may share it."""
    import numpy as np

    if hasattr(value, "detach"):
        value = value.detach().float().cpu().numpy()
    elif isinstance(value, np.ndarray) and isinstance(value.base, bytes) and (value.dtype, value.ndim) == ("f4", 2):
        return value
    try:
        array = np.asarray(value, np.float32)
    except (TypeError, ValueError):
        raise ValueError("expected an array of numbers, tokens by hidden size") from None
    if array.ndim != 2 or not array.size:
        raise ValueError(f"expected an array of tokens by hidden size, not one of shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError("it holds NaN or infinity")
    return np.ndarray(array.shape, np.float32, array.tobytes())


FloatArray: TypeAlias = Annotated[Any, PlainSerializer(_plain, when_used="json")]
Embeddings: TypeAlias = Annotated[FloatArray, BeforeValidator(_embeddings)]
_Indices: TypeAlias = Annotated[tuple[StrictInt, ...], Field(min_length=1)]
Layers: TypeAlias = Annotated[_Indices, BeforeValidator(_indices)]
Positions: TypeAlias = Annotated[Literal["all", "prompt", "output"] | _Indices, BeforeValidator(_indices)]


class Activations(StrictModel):
    """Where to read the residual stream."""

    model_config = ConfigDict(frozen=True)

    layers: Layers  # at the output of each; negative ones count from the last
    positions: Positions = "all"  # in the prompt and the output together; negative ones count from the prompt's end


class Steering(StrictModel):
    """A change to the residual stream."""

    model_config = ConfigDict(frozen=True)

    vector: Annotated[tuple[float, ...], BeforeValidator(_plain), Field(min_length=1, repr=False)]
    layers: Layers
    positions: Positions = "all"
    mode: Literal["add", "project_out"] = "add"
    scale: float = 1.0  # how much of the vector is added, or of the stream's part along it is removed

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        largest = max(map(abs, self.vector))
        if largest * max(abs(self.scale), 1) > 1e30:
            raise ValueError("the vector times its scale is too large for float32")
        if self.mode == "project_out" and largest < 1e-30:
            raise ValueError("a vector of zeros has no direction to project out")
        return self
