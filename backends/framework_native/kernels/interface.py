"""What a model may ask of kernels. Matrices, norms, activations and the KV cache are in the kernels' own layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import torch

from framework import EngineError, InvalidRequestError, LoadError, UnsupportedError
from framework.backend import Token
from framework.sampling import Draw
from framework_native.scheduling.plan import Plan

if TYPE_CHECKING:
    from framework_native.models.adapter import Adapter
    from framework_native.models.weights import Weights

Activation: TypeAlias = Literal["none", "silu", "gelu_tanh", "relu"]
Matrix: TypeAlias = Any
Stack: TypeAlias = Any
Norm: TypeAlias = Any
Rows: TypeAlias = Any
ReadTokens: TypeAlias = Callable[[], list[Token | None]]  # waits for a step, and gives a token for each draw

INT8_BLOCK = 32  # with int8, this many consecutive inputs share a scale, in each output's weights and in each row


class StepError(EngineError):
    """A step could not run. Its requests fail, and the runner is fit for the next."""


REFUSALS = (InvalidRequestError, UnsupportedError, LoadError, StepError)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions; with fewer, the last ones do not turn
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Attention:
    layer: int
    query_heads: int
    scale: float
    window: int | None = None  # how many positions a token sees, its own included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class Mixture:
    router: Matrix  # scores every expert
    chosen: int  # how many experts a row goes through
    normalised: bool  # their weights are a softmax over those alone, and not over all
    first: int  # the number of the first expert that this rank holds
    mlp_in: Stack
    mlp_out: Stack


@dataclass(frozen=True)
class CacheShape:
    block_size: int
    layers: int
    kv_heads: int
    head_dim: int

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.block_size * self.layers * self.kv_heads * self.head_dim * dtype.itemsize


class Correction(NamedTuple):
    """What an adapter adds to a matrix's product, before any activation: rows @ down.T @ up.T. Both are float32."""

    matrix: Matrix
    down: torch.Tensor  # [ranks, inputs]
    up: torch.Tensor  # [outputs of all the parts, ranks]


def with_states(
    tokens: Sequence[Token | None], draws: Sequence[Draw], states: Sequence[Sequence[float]]
) -> list[Token | None]:
    """`states` has one for each draw that wants it."""
    given = dict(zip((index for index, draw in enumerate(draws) if draw.rules.hidden_states), states, strict=True))
    return [token and token._replace(hidden=given.get(index, ())) for index, token in enumerate(tokens)]


class Operations(Protocol):
    """The calls of one forward pass. They may be recorded once and replayed, so a model cannot branch on rows."""

    def embed(
        self, tokens: Matrix, positions: Matrix | None, first_token: int | None = None, scale: float = 1.0
    ) -> Rows:
        """Each token's row times `scale`, or the vector that its chunk gives instead, plus its position's row.

        With `first_token`, the table is a shard that starts there, and tokens outside it give zeros. So do the given
        vectors, except in the first shard.
        """

    def angles(self, rope: Rope) -> Rows:
        """The cosines, then the sines, for each token's position."""

    def linear(
        self,
        rows: Rows,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """activation(norm(rows) @ matrix + bias) + residual. A gated matrix gives activation(gate) * up.

        A row whose chunk names an adapter also gets that adapter's correction of the matrix.
        """

    def norm(self, rows: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        """norm(rows) + residual, in float32."""

    def attention(self, qkv: Rows, angles: Rows | None, attention: Attention) -> Rows:
        """Norms and rotates, writes keys and values to the cache, and attends to it. May overwrite `qkv`."""

    def experts(self, rows: Rows, mixture: Mixture, norm: Norm, activation: Activation) -> Rows:
        """Each chosen expert's weighted MLP of norm(rows), best first, side by side. Another rank's gives zeros."""

    def fold(self, rows: Rows, count: int, residual: Rows | None = None) -> Rows:
        """The sum of the `count` pieces that lie side by side in each row, plus `residual`."""

    def cap(self, rows: Rows, limit: float) -> Rows:
        """limit * tanh(rows / limit). May overwrite `rows`."""

    def select(self, rows: Rows) -> Rows:
        """Keeps the rows that want logits. From then on, a model works on no others."""

    def join(self, rows: Rows, widths: Sequence[int], residual: Rows | None = None) -> Rows:
        """Every rank's columns side by side, plus `residual`. `widths` says how many each rank has."""

    def total(self, rows: Rows, residual: Rows | None = None) -> Rows:
        """The sum of every rank's rows, plus `residual`."""


class Model(Protocol):
    def forward(self, operations: Operations) -> Rows:
        """The hidden states of the rows that want logits."""

    def logits(self, operations: Operations, hidden: Rows) -> Rows: ...

    def states(self, operations: Operations, hidden: Rows) -> Rows:
        """The hidden states after the final norm."""

    def update(self, weights: "Weights") -> int: ...

    def corrections(self, adapter: "Adapter") -> Iterator[Correction]: ...


class Runner(Protocol):
    """A model with its KV cache.

    What changes the model or the cache is called between steps. One of `REFUSALS` then means that nothing changed.
    """

    runs_ahead: bool  # `start` returns while the step runs, and takes placeholders in tokens and histories

    def start(self, plan: Plan, draws: Sequence[Draw]) -> ReadTokens:
        """The draws are in the order of their rows, which count the plan's `logit_rows`."""

    def update_weights(self, weights: "Weights") -> int:
        """Replaces those of the model's tensors that `weights` has. Returns by how many bytes the weights grew."""

    def load_adapter(self, adapter: "Adapter") -> None:
        """Chunks may then name its digest. Loading it again does nothing."""

    def unload_adapter(self, digest: str) -> None: ...

    def sleep(self) -> None:
        """Gives the cache's memory back. Its contents are lost, and no step may start before `wake`."""

    def wake(self) -> None: ...

    def interrupt(self) -> None:
        """From another thread, before `close`: ends any wait that might not end by itself."""

    def close(self) -> None: ...


class Kernels(Protocol):
    """Puts a model's weights into the kernels' layout."""

    def matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False) -> Matrix:
        """Copies [outputs, inputs] tensors, one after another. A gated matrix has two: the gate, then up."""

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        """Experts' matrices, of one shape and with no bias. Each can still be written to."""

    def norm(self, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, centered: bool) -> Norm:
        """LayerNorm if `centered`, otherwise RMSNorm."""

    def growth(self, matrix: Matrix, dtype: torch.dtype) -> int:
        """How many more bytes of the host's memory the matrix takes once weights of this dtype are written to it."""

    def write_weights(self, matrix: Matrix, first: int, part: torch.Tensor) -> None:
        """Replaces the outputs from `first` on, counted over all the parts. It rounds only where `matrix` would."""

    def write_bias(self, matrix: Matrix, first: int, part: torch.Tensor) -> None: ...

    def write_norm(self, norm: Norm, values: torch.Tensor, is_bias: bool) -> None: ...


class HostKernels(Kernels, Protocol):
    """Kernels that run on the CPU."""

    name: str
    dtype: torch.dtype  # of the KV cache and the inputs of products; sums are always float32
    threads: int
    batch_invariant: bool

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        """The most that a weight of this dtype takes once it is stored."""

    def runner(self, model: Model, shape: CacheShape, blocks: int, max_tokens: int) -> Runner: ...
