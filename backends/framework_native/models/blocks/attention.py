"""Causal self-attention, with paged keys and values."""

from dataclasses import dataclass

from framework_native.kernels.operations import Attention, Operations, Rope, Rows
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock, load_projection
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import Paged


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Block):
    query_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    window: int | None = None  # how many positions a token sees, its own included
    softcap: float | None = None
    gated: bool = False  # each head's queries are followed by as many gates, whose sigmoids multiply its result
    norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that holds all three
    query_norm: str | None = None  # of each head
    key_norm: str | None = None
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False
    out_bias: bool = False
    transposed: bool = False  # its matrices are saved as [inputs, outputs]

    def cache(self, shard: Shard) -> Paged:
        return Paged(len(shard.kv_heads(self)), self.head_dim, self.window)

    def linears(self, hidden_size: int) -> list[Linear]:
        """Queries, keys, values, and the output."""
        queries, keys = self.query_heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = queries * (1 + self.gated), keys, keys

        def projection(name: str, outputs: int) -> Linear:
            return Linear.whole(self.module(name), outputs, hidden_size, self.qkv_bias, self.transposed)

        if len(self.qkv) == 1:
            qkv = projection(self.qkv[0], sum(sizes)).split(*sizes)
        else:
            qkv = [projection(name, size) for name, size in zip(self.qkv, sizes, strict=True)]
        return [*qkv, Linear.whole(self.module(self.out), hidden_size, queries, self.out_bias, self.transposed)]

    def most_ranks(self) -> tuple[int, str]:
        return self.query_heads, "attention heads"

    def load(self, loader: Loader) -> LoadedBlock:
        shard, rope = loader.shard, self.rope
        query, key, value, out = self.linears(loader.model.hidden_size)
        queries = [self._columns(each.query_heads(self)) for each in shard.everyone()]
        keys = self._columns(shard.kv_heads(self))
        norm = self.load_norm(loader, self.norm)
        kv, gates = [key.with_outputs(keys), value.with_outputs(keys)], None
        if self.gated:
            own = shard.query_heads(self)
            halves = query.split(*[self.head_dim] * 2 * self.query_heads)[2 * own.start : 2 * own.stop]
            qkv, gates = loader.matrices([*halves[::2], *kv], halves[1::2])
        else:
            qkv = loader.matrix([query.with_outputs(queries[shard.rank]), *kv])
        attention = Attention(
            cache=loader.cache_place(),
            query_heads=len(shard.query_heads(self)),
            scale=self.head_dim**-0.5 if self.scale is None else self.scale,
            window=self.window,
            softcap=self.softcap,
            query_norm=self.load_norm(loader, self.query_norm, self.head_dim),
            key_norm=self.load_norm(loader, self.key_norm, self.head_dim),
        )

        def attend(forward: ForwardPass, hidden: Rows) -> Rows:
            operations, angles = forward.operations, forward.angles(rope)
            rotated = operations.write_kv(operations.linear(hidden, qkv, norm=norm), angles, attention)
            return operations.attend(rotated, attention)

        output = self.load_output(loader, load_projection(loader, out, queries))

        def gate_and_output(operations: Operations, inner: Rows, hidden: Rows) -> Rows:
            return output(operations, operations.gate(inner, operations.linear(hidden, gates, norm=norm)), hidden)

        return LoadedBlock(attend, gate_and_output if self.gated else output)

    def _columns(self, heads: range) -> range:
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)
