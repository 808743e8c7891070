"""The first and the last block: from tokens to the residual stream, and from it to logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from framework_native.kernels.operations import Operations, Rows
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader


@dataclass(frozen=True, kw_only=True)
class Embedding:
    module: str = "embed_tokens"
    positions: str | None = None  # a table of learned ones
    multiplier: float = 1.0  # unlike the model's `embedding_scale`, it also applies to rows that are given as vectors

    def load(self, loader: Loader) -> Callable[[Operations], Rows]:
        model, shard, scale = loader.model, loader.shard, loader.model.embedding_scale
        tokens, first_token, positions = loader.vocabulary(self.module), shard.part(model.vocab_size).start, None
        if self.positions is not None:
            table = Linear.whole(self.positions, model.context, model.hidden_size)
            if shard.rank:  # the first rank adds them
                loader.skip(f"{table.module}.weight", *table.saved_shape)
            else:
                positions = loader.matrix([table])

        def look_up(operations: Operations) -> Rows:
            if shard.ranks == 1:
                return operations.embed(tokens, positions, None, scale)
            # Exact: one rank has the token, one has the position, and the rest add zeros.
            return operations.all_reduce(operations.embed(tokens, positions, first_token, scale))

        if self.multiplier == 1:
            return look_up
        multiplier = loader.constant(self.multiplier)
        return lambda operations: operations.scale(look_up(operations), multiplier)


class LoadedHead(NamedTuple):
    """What a head makes of the residual stream."""

    logits: Callable[[Operations, Rows], Rows]
    states: Callable[[Operations, Rows], Rows]  # after the final norm


@dataclass(frozen=True, kw_only=True)
class LmHead:
    norm: str = "norm"
    module: str = "lm_head"
    tied: bool  # to the embedding
    scale: float = 1.0  # of the logits
    softcap: float | None = None

    def load(self, loader: Loader) -> LoadedHead:
        matrix, norm = loader.vocabulary(self.module), loader.norm(self.norm, loader.model.hidden_size)
        softcap, widths = self.softcap, loader.shard.widths(loader.model.vocab_size)
        scale = None if self.scale == 1 else loader.constant(self.scale)

        def logits(operations: Operations, hidden: Rows) -> Rows:
            own = operations.linear(hidden, matrix, norm=norm)
            if scale is not None:
                own = operations.scale(own, scale)
            if softcap is not None:
                own = operations.cap(own, softcap)
            return own if len(widths) == 1 else operations.all_gather(own, widths)

        return LoadedHead(logits, lambda operations, hidden: operations.norm(hidden, norm))
