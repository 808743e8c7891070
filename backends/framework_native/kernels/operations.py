"""What a model may ask of kernels in a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from framework_native.kernels.weights import Matrix, Norm, Stack, Vector
from framework_native.scheduling.cache_layout import CachePlace

# "relu2" is ReLU squared. "clamped_swiglu" is gpt-oss's: g * sigmoid(alpha * g) * (up + 1), where the gate g is at
# most the limit, and up is within it.
Activation: TypeAlias = Literal["none", "silu", "gelu_tanh", "relu", "relu2", "gelu", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
Rows: TypeAlias = Any  # activations, a row for each token, in the kernels' own form


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions; with fewer, the last ones do not turn
    scale: float = 1.0
    axes: tuple[int, ...] = ()  # M-RoPE: the position that each frequency follows, of time, height and width


@dataclass(frozen=True, kw_only=True)
class Attention:
    cache: CachePlace
    query_heads: int
    scale: float
    window: int | None = None  # how many positions a token sees, its own included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    sinks: Vector | None = None  # for each query head, the score of one more position, whose value is zero
    latent: int = 0  # where `write_latent` fills the cache, how many of a key's first dimensions are also its value
    bidirectional: bool = False  # a row that is given as a vector also sees the later rows of its `Embedded`


@dataclass(frozen=True, kw_only=True)
class Convolution:
    cache: CachePlace  # of a state, [taps - 1, channels]: the last tokens' inputs, the oldest first
    weights: Vector  # [taps, channels], the oldest token's first
    bias: Vector | None = None


@dataclass(frozen=True, kw_only=True)
class Mixture:
    router: Matrix  # scores every expert
    chosen: int  # how many experts a row goes through
    normalised: bool  # their weights are a softmax over those alone, and not over all
    first: int  # the number of the first expert that this rank holds
    mlp_in: Stack
    mlp_out: Stack
    # With a bias, the weights are sigmoids of the scores, and no softmax. It is added to them for the choice alone.
    choice_bias: Vector | None = None
    groups: int = 1  # of neighbouring experts
    chosen_groups: int = 1  # a row's experts come from these: the groups whose best two add up to the most
    scale: float = 1.0  # of every weight
    expert_scales: Vector | None = None
    router_norm: Norm | None = None  # where the router does not share the experts'
    latent: Matrix | None = None  # narrows the normed rows for the experts, whose results are as narrow


@dataclass(frozen=True)
class GroupNorm:
    """An RMSNorm of each `size` consecutive columns."""

    weight: Vector  # for all the columns, or for one group and shared by all
    size: int
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A layer of Gated DeltaNet, which has a `norm`, or of Mamba-2, which has a `skip`.

    A row holds queries, keys, values, gates, each head's step, and for Gated DeltaNet each head's beta. The first three
    go through the convolution and SiLU. Then for each head, whose state S is a [key_dim, value_dim] matrix:

        dt = softplus(step + step_bias);  S *= exp(-exp(log_decay_rate) * dt)
        Gated DeltaNet:  S += outer(k, sigmoid(beta) * (v - k @ S));  result = norm(q @ S) * silu(gates)
        Mamba-2:         S += outer(k, dt * v);                       result = (q @ S + skip * v) * silu(gates)

    Gated DeltaNet first scales k to length 1, and q to length 1 / sqrt(key_dim).
    """

    convolution: Convolution  # its state is followed by the heads'
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    log_decay_rates: Vector  # this, `step_bias` and `skip` have a value for each head
    step_bias: Vector
    skip: Vector | None = None
    norm: GroupNorm | None = None

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


class Operations(Protocol):
    """The calls of one forward pass. They may be recorded once and replayed, so a model cannot branch on rows."""

    def embed(
        self,
        tokens: Matrix,
        positions: Matrix | None,
        first_token: int | None = None,
        scale: float = 1.0,
        stand_in: int | None = None,
    ) -> Rows:
        """Each token's row times `scale`, or the vector that its chunk gives instead, plus its position's row.

        With `first_token`, the table is a shard that starts there, and tokens outside it give zeros. So do the given
        vectors, except in the first shard. With `stand_in`, that token takes the place of every given vector.
        """

    def add_embedded(self, rows: Rows, level: int) -> Rows:
        """Adds to each row that was given as a vector that level of the vector. May overwrite `rows`."""

    def angles(self, rope: Rope) -> Rows:
        """The cosines, then the sines, for each token's position. With `axes`, the plan's `rope_offsets` move it."""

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

        A row whose chunk names an adapter also gets its LoRA delta for the matrix.
        """

    def norm(self, rows: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        """norm(rows) + residual, in float32."""

    def write_kv(self, qkv: Rows, angles: Rows | None, attention: Attention) -> Rows:
        """Norms and rotates, writes keys and values to the cache, and returns the queries. May overwrite `qkv`.

        A layer that reads another's cache gives its queries alone, and nothing is written.
        """

    def write_latent(
        self, absorbed: Rows, rotary: Rows, latents: Rows, angles: Rows, attention: Attention, interleaved: bool
    ) -> Rows:
        """Rotates the last columns of `latents`, and caches them whole, in the room of one head's key and value.

        Returns each head's query: its part of `absorbed`, then its part of `rotary`, rotated. If `interleaved`,
        neighbouring dimensions turn together.
        """

    def attend(self, queries: Rows, attention: Attention) -> Rows:
        """Attends to what the cache holds, this step's keys and values included."""

    def short_conv(self, rows: Rows, convolution: Convolution) -> Rows:
        """c * (conv(b * x) + bias), where each row is b, c and x side by side. Reads and writes the chunks' states."""

    def recur(self, rows: Rows, recurrence: Recurrence) -> Rows:
        """The heads' results side by side. Reads and writes the chunks' states, and may overwrite `rows`."""

    def group_norm(self, rows: Rows, norm: GroupNorm) -> Rows: ...

    def gate(self, rows: Rows, gates: Rows) -> Rows:
        """rows * sigmoid(gates), which have as many columns or one."""

    def experts(self, rows: Rows, mixture: Mixture, norm: Norm | None, activation: Activation) -> Rows:
        """Each chosen expert's weighted MLP of norm(rows), best first, side by side. Another rank's gives zeros."""

    def linear_per_head(self, rows: Rows, matrices: Stack) -> Rows:
        """Each head's columns times its own matrix."""

    def position_scales(self, beta: float, period: int) -> Rows:
        """One column: 1 + beta * log(1 + floor(position / period))."""

    def scale(self, rows: Rows, factor: Vector, residual: Rows | None = None) -> Rows:
        """rows * factor + residual, in float32. The factor is one value."""

    def multiply(self, rows: Rows, factors: Rows, first: int = 0) -> Rows:
        """`rows` times the columns of `factors` from `first` on, or times its only column."""

    def norm_columns(self, rows: Rows, norm: Norm, first: int, count: int = 1) -> Rows:
        """From column `first` on, norms `count` runs of columns, each as wide as the norm. May overwrite `rows`."""

    def columns(self, rows: Rows, ranges: Sequence[range]) -> Rows:
        """These columns, side by side."""

    def fold(self, rows: Rows, count: int, residual: Rows | None = None) -> Rows:
        """The sum of the `count` pieces that lie side by side in each row, plus `residual`."""

    def cap(self, rows: Rows, limit: float) -> Rows:
        """limit * tanh(rows / limit). May overwrite `rows`."""

    def select(self, rows: Rows) -> Rows:
        """Keeps the rows that want logits. From then on, a model works on no others."""

    def unselect(self, rows: Rows) -> Rows:
        """Puts selected rows back in their places, with zeros between, for an operation that needs their positions."""

    def all_gather(self, rows: Rows, widths: Sequence[int], residual: Rows | None = None) -> Rows:
        """Every rank's columns side by side, plus `residual`. `widths` says how many each rank has."""

    def all_reduce(self, rows: Rows, residual: Rows | None = None) -> Rows:
        """The sum of every rank's rows, plus `residual`."""
