"""Causal self-attention, with paged keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from framework_native.kernels.operations import Attention, Operations, Rope, Rows
from framework_native.kernels.weights import Matrix, Norm
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock, load_projection
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import CachePlace, Paged


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Block):
    query_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    window: int | None = None  # how many positions a token sees, its own included
    softcap: float | None = None
    image_span: int = 0  # if an image's tokens attend to each other in both directions, the most that it may have
    gated: bool = False  # each head's queries are followed by as many gates, whose sigmoids multiply its result
    norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that holds all three
    query_norm: str | None = None  # of each head
    key_norm: str | None = None
    norms_span_heads: bool = False  # those two norms take all the heads at once
    value_norm: bool = False  # of each head, with no weights
    sinks: str | None = None  # a tensor with each head's score for one more position, whose value is zero
    # (beta, period): queries are multiplied by 1 + beta * log(1 + floor(position / period))
    position_scaling: tuple[float, int] | None = None
    by_head: bool = False  # a fused module holds each head's query, key and value together
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False
    out_bias: bool = False
    transposed: bool = False  # its matrices are saved as [inputs, outputs]

    def cache(self, shard: Shard) -> Paged | None:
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
        shard, rope, scaling = loader.shard, self.rope, self.position_scaling
        *first, out = self.linears(loader.model.hidden_size)
        norm, gates = self.load_norm(loader, self.norm), None
        if self.norms_span_heads:
            project = self._load_normed_whole(loader, first, norm)
        else:
            qkv, gates = self._load_own_heads(loader, first)

            def project(operations: Operations, hidden: Rows) -> Rows:
                return operations.linear(hidden, qkv, norm=norm)

        loader.attention_caches[self.layer] = place = loader.cache_place()
        attention = self._load_attention(loader, place)
        value_norm = loader.weightless_norm(self.head_dim) if self.value_norm else None
        kv_heads = len(shard.kv_heads(self))
        first_value = (attention.query_heads + kv_heads) * self.head_dim

        def attend(forward: ForwardPass, hidden: Rows) -> Rows:
            operations, angles = forward.operations, forward.angles(rope)
            heads = project(operations, hidden)
            if value_norm is not None:
                heads = operations.norm_columns(heads, value_norm, first_value, kv_heads)
            queries = operations.write_kv(heads, angles, attention)
            if scaling is not None:
                if scaling not in forward.kept:
                    forward.kept[scaling] = operations.position_scales(*scaling)
                queries = operations.multiply(queries, forward.kept[scaling])
            return operations.attend(queries, attention)

        output = self._load_out(loader, out)

        def gate_and_output(operations: Operations, inner: Rows, hidden: Rows) -> Rows:
            return output(operations, operations.gate(inner, operations.linear(hidden, gates, norm=norm)), hidden)

        return LoadedBlock(attend, gate_and_output if self.gated else output)

    def _load_own_heads(self, loader: Loader, qkv: Sequence[Linear]) -> tuple[Matrix, Matrix | None]:
        """The matrix of this rank's queries, keys and values, and any of its gates."""
        (query, key, value), own, keys = qkv, loader.shard.query_heads(self), self._columns(loader.shard.kv_heads(self))
        if self.by_head:
            thirds = replace(query, outputs=range(query.shape[0])).split(*[self.head_dim] * 3 * self.query_heads)
            return loader.matrix([thirds[3 * head + kind] for kind in range(3) for head in own]), None
        kv = key.with_outputs(keys), value.with_outputs(keys)
        if not self.gated:
            return loader.matrix([query.with_outputs(self._columns(own)), *kv]), None
        halves = query.split(*[self.head_dim] * 2 * self.query_heads)[2 * own.start : 2 * own.stop]
        matrix, gates = loader.matrices([*halves[::2], *kv], halves[1::2])
        return matrix, gates

    def _load_normed_whole(
        self, loader: Loader, qkv: Sequence[Linear], norm: Norm | None
    ) -> Callable[[Operations, Rows], Rows]:
        """A norm's sum needs every head, so ranks all-gather the projection, and only then take their own heads."""
        shard, sizes = loader.shard, [len(each.outputs) for each in qkv]
        starts, part, widths = (0, sizes[0], sizes[0] + sizes[1]), shard.part(sum(sizes)), shard.widths(sum(sizes))
        parts = [
            each.with_outputs(range(max(0, part.start - start), max(0, part.stop - start)))
            for each, start in zip(qkv, starts, strict=True)
        ]
        matrix = loader.matrix(parts)
        names = zip((self.query_norm, self.key_norm), sizes, starts, strict=False)
        norms = [(self.load_norm(loader, name, size), start) for name, size, start in names if name is not None]
        heads = shard.query_heads(self), shard.kv_heads(self), shard.kv_heads(self)
        own = [
            range(sum(sizes))[start:][each.start : each.stop]
            for each, start in zip(map(self._columns, heads), starts, strict=True)
        ]

        def project(operations: Operations, hidden: Rows) -> Rows:
            rows = operations.linear(hidden, matrix, norm=norm)
            if shard.ranks > 1:
                rows = operations.all_gather(rows, widths)
            for each, start in norms:
                rows = operations.norm_columns(rows, each, start)
            return rows if shard.ranks == 1 else operations.columns(rows, own)

        return project

    def _load_attention(self, loader: Loader, cache: CachePlace) -> Attention:
        own, sinks = loader.shard.query_heads(self), None
        if self.sinks is not None:
            sinks = loader.vector(
                self.module(self.sinks), (self.query_heads,), lambda saved: saved[own.start : own.stop]
            )
        return Attention(
            cache=cache,
            query_heads=len(own),
            scale=self.head_dim**-0.5 if self.scale is None else self.scale,
            window=self.window,
            softcap=self.softcap,
            query_norm=None if self.norms_span_heads else self.load_norm(loader, self.query_norm, self.head_dim),
            key_norm=None if self.norms_span_heads else self.load_norm(loader, self.key_norm, self.head_dim),
            sinks=sinks,
            bidirectional=self.image_span > 0 and loader.model.takes_images,  # prompt_embeds are causal
        )

    def _load_out(self, loader: Loader, out: Linear) -> Callable[[Operations, Rows, Rows], Rows]:
        queries = [self._columns(each.query_heads(self)) for each in loader.shard.everyone()]
        return self.load_output(loader, load_projection(loader, out, queries))

    def _columns(self, heads: range) -> range:
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)


@dataclass(frozen=True, kw_only=True)
class SharedKvAttention(SelfAttention):
    """It has queries alone, and attends to an earlier layer's cache, whose heads and window it must have.

    After the last layer that writes a cache, it runs only for the rows that want logits.
    """

    kv_layer: int

    def cache(self, shard: Shard) -> None:
        return None

    def linears(self, hidden_size: int) -> list[Linear]:
        query, _, _, out = super().linears(hidden_size)
        return [query, out]

    def load(self, loader: Loader) -> LoadedBlock:
        (query, out), rope = self.linears(loader.model.hidden_size), self.rope
        norm = self.load_norm(loader, self.norm)
        matrix = loader.matrix([query.with_outputs(self._columns(loader.shard.query_heads(self)))])
        attention = self._load_attention(loader, loader.attention_caches[self.kv_layer])

        def attend(forward: ForwardPass, hidden: Rows) -> Rows:
            operations = forward.operations
            queries = operations.linear(hidden, matrix, norm=norm)
            if forward.selected:
                queries = operations.unselect(queries)
            mixed = operations.attend(operations.write_kv(queries, forward.angles(rope), attention), attention)
            return operations.select(mixed) if forward.selected else mixed

        return LoadedBlock(attend, self._load_out(loader, out))
