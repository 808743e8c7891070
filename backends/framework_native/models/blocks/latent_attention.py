"""DeepSeek's multi-head latent attention, which caches one small latent for each token in place of heads."""

from dataclasses import dataclass, replace

from framework_native.kernels.operations import Attention, Operations, Rope, Rows
from framework_native.kernels.weights import Stack
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock, load_projection
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import Paged

_LATENT_EPSILON = 1e-6  # of the two inner norms, whatever the config says


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    """`kv_b_proj` would expand a latent into each head's key and value. Here its key half is absorbed into the queries
    and its value half applied after attention, in prefill as in decode, so that both give the same bits."""

    query_heads: int
    query_rank: int | None  # of a low-rank query projection
    latent: int
    still_dim: int  # of a head's query and key, the part that does not rotate
    value_dim: int
    rope: Rope  # of the rest, whose key all heads share
    interleaved: bool  # neighbouring dimensions rotate together
    scale: float
    bias: bool = False
    norm: str | None = "input_layernorm"

    @property
    def kv_heads(self) -> int:
        """So every rank holds the whole cache."""
        return 1

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    def cache(self, shard: Shard) -> Paged:
        return Paged(1, (self.latent + self.rotary_dim) // 2)  # a key and a value of this size are one latent

    def linears(self, hidden_size: int) -> list[Linear]:
        """The one or two of the queries, the latent's, its expansion, and the output."""

        def linear(name: str, outputs: int, inputs: int, bias: bool = self.bias) -> Linear:
            return Linear.whole(self.module(f"self_attn.{name}"), outputs, inputs, bias)

        width, rank = self.query_heads * (self.still_dim + self.rotary_dim), self.query_rank
        queries = [linear("q_proj", width, hidden_size, False)]
        if rank is not None:
            queries = [linear("q_a_proj", rank, hidden_size), linear("q_b_proj", width, rank, False)]
        latent = linear("kv_a_proj_with_mqa", self.latent + self.rotary_dim, hidden_size)
        expansion = linear("kv_b_proj", self.query_heads * (self.still_dim + self.value_dim), self.latent, False)
        return [*queries, latent, expansion, linear("o_proj", hidden_size, self.query_heads * self.value_dim)]

    def most_ranks(self) -> tuple[int, str]:
        return self.query_heads, "attention heads"

    def load(self, loader: Loader) -> LoadedBlock:
        *compress, query, latent, expansion, out = self.linears(loader.model.hidden_size)
        own, rope, interleaved = loader.shard.query_heads(self), self.rope, self.interleaved
        norm = query_norm = self.load_norm(loader, self.norm)
        compressed = loader.matrix(compress) if compress else None
        if self.query_rank is not None:
            query_norm = loader.norm(self.module("self_attn.q_a_layernorm"), self.query_rank, epsilon=_LATENT_EPSILON)
        halves = query.split(*[self.still_dim, self.rotary_dim] * self.query_heads)[2 * own.start : 2 * own.stop]
        still, rotary = loader.matrices(halves[::2], halves[1::2])
        to_latent, (absorb, expand) = loader.matrix([latent]), self._load_expansion(loader, expansion, own)
        latent_norm = loader.norm(self.module("self_attn.kv_a_layernorm"), self.latent, epsilon=_LATENT_EPSILON)
        attention = Attention(cache=loader.cache_place(), query_heads=len(own), scale=self.scale, latent=self.latent)

        def attend(forward: ForwardPass, hidden: Rows) -> Rows:
            operations, angles = forward.operations, forward.angles(rope)
            latents = operations.norm_columns(operations.linear(hidden, to_latent, norm=norm), latent_norm, 0)
            source = hidden if compressed is None else operations.linear(hidden, compressed, norm=norm)
            absorbed = operations.linear_per_head(operations.linear(source, still, norm=query_norm), absorb)
            turning = operations.linear(source, rotary, norm=query_norm)
            queries = operations.write_latent(absorbed, turning, latents, angles, attention, interleaved)
            return operations.attend(queries, attention)

        heads = [each.query_heads(self) for each in loader.shard.everyone()]
        values = [range(each.start * self.value_dim, each.stop * self.value_dim) for each in heads]
        output = self.load_output(loader, load_projection(loader, out, values))

        def expand_and_output(operations: Operations, inner: Rows, hidden: Rows) -> Rows:
            return output(operations, operations.linear_per_head(inner, expand), hidden)

        return LoadedBlock(attend, expand_and_output)

    def _load_expansion(self, loader: Loader, whole: Linear, own: range) -> tuple[Stack, Stack]:
        """Each head's key half of `kv_b_proj`, transposed, and its value half."""
        halves = whole.split(*[self.still_dim, self.value_dim] * self.query_heads)[2 * own.start : 2 * own.stop]
        back = replace(whole, shape=whole.shape[::-1], outputs=whole.inputs, transposed=True, reversed=True)
        keys = [replace(back, inputs=each.outputs) for each in halves[::2]]
        matrices = loader.matrices(*([each] for each in (*keys, *halves[1::2])))
        return loader.kernels.stack(matrices[: len(own)]), loader.kernels.stack(matrices[len(own) :])
