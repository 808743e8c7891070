"""What the engine may ask of a loaded model: steps, and changes between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from framework import EngineError, InvalidRequestError, LoadError, UnsupportedError
from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels.hooks import AfterLayer, LayerHook
from framework_native.kernels.operations import Operations, Rows
from framework_native.kernels.weights import Kernels, LoraDelta
from framework_native.models.adapter import Adapter
from framework_native.models.weights import Weights
from framework_native.scheduling.cache_layout import CacheLayout
from framework_native.scheduling.plan import StepPlan

ReadTokens: TypeAlias = Callable[[], list[Token | None]]  # waits for a step, and gives a token for each draw
Routes: TypeAlias = Sequence[Sequence[Sequence[int]]]  # for each mixture of experts and each row, the experts chosen


class StepError(EngineError):
    """A step could not run. Its requests fail, and the runner is fit for the next."""


REFUSALS = (InvalidRequestError, UnsupportedError, LoadError, StepError)


def with_states(
    tokens: Sequence[Token | None], draws: Sequence[Draw], states: Sequence[Sequence[float]]
) -> list[Token | None]:
    """`states` has one for each draw that wants it."""
    given = dict(zip((index for index, draw in enumerate(draws) if draw.rules.hidden_states), states, strict=True))
    return [token and token._replace(hidden=given.get(index, ())) for index, token in enumerate(tokens)]


def with_routes(tokens: Sequence[Token | None], draws: Sequence[Draw], routes: Routes) -> list[Token | None]:
    """The rows of `routes` are those that want logits."""
    return [
        token._replace(experts=[layer[draw.row] for layer in routes]) if token and draw.rules.routed_experts else token
        for token, draw in zip(tokens, draws, strict=True)
    ]


class Model(Protocol):
    def forward(self, operations: Operations, after_layer: AfterLayer | None = None) -> Rows:
        """The hidden states of the rows that want logits."""

    def logits(self, operations: Operations, hidden: Rows) -> Rows: ...

    def states(self, operations: Operations, hidden: Rows) -> Rows:
        """The hidden states after the final norm."""

    def update(self, weights: Weights) -> int: ...

    def release(self) -> None: ...

    def lora_deltas(self, adapter: Adapter) -> Iterator[LoraDelta]: ...


class Runner(Protocol):
    """A model with its caches.

    What changes the model or the cache is called between steps. One of `REFUSALS` then means that nothing changed.
    """

    runs_ahead: bool  # `start` returns while the step runs, and takes placeholders in tokens and histories

    def start(self, plan: StepPlan, draws: Sequence[Draw]) -> ReadTokens:
        """The draws are in the order of their rows, which count the plan's `logit_rows`."""

    def head_rows(self, plan: StepPlan) -> Any:
        """In place of `start`, for a model that is pooled: its head's result for the `logit_rows`, as a NumPy array."""

    def set_hooks(self, hooks: Mapping[int, LayerHook]) -> None:
        """By layer, for the next `start` alone."""

    def read_activations(self) -> dict[int, Any]:
        """Waits for the step just started, and gives the rows that its hooks read, as a NumPy array for each layer."""

    def update_weights(self, weights: Weights) -> int:
        """Replaces those of the model's tensors that `weights` has. Returns by how many bytes the weights grew."""

    def load_adapter(self, adapter: Adapter) -> None:
        """Chunks may then name its digest. Loading it again does nothing."""

    def unload_adapter(self, digest: str) -> None: ...

    def sleep(self) -> None:
        """Gives the cache's memory back. Its contents are lost, and no step may start before `wake`."""

    def release_weights(self) -> None:
        """While asleep: gives the weights' memory back too. A whole update must come before `wake`."""

    def wake(self) -> None: ...

    def interrupt(self) -> None:
        """From another thread, before `close`: ends any wait that might not end by itself."""

    def close(self) -> None: ...


class HostKernels(Kernels, Protocol):
    """Kernels that run on the CPU."""

    name: str
    dtype: torch.dtype  # of the KV cache and the inputs of matmuls; sums are always float32
    threads: int
    batch_invariant: bool
    keeps_packed: bool  # quantised weights, which other kernels widen

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        """The most that a weight of this dtype takes once it is stored."""

    def runner(self, model: Model, cache: CacheLayout, max_tokens: int) -> Runner: ...
