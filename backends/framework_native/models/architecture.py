"""A model as a list of blocks. It holds no tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from framework import InvalidRequestError
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.ends import Embedding, LmHead
from framework_native.models.blocks.pooling_heads import ClassifierHead, PoolingHead
from framework_native.models.config import ModelConfig
from framework_native.models.linear import Linear
from framework_native.models.names import Stacked, TensorNames
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import CacheSpec, Paged


class PerLayer(tuple[Any, ...]):
    """For `replace_blocks`: a value for each layer, in place of one for all."""

    __slots__ = ()


@dataclass(frozen=True, kw_only=True)
class Architecture(ModelConfig):
    names: TensorNames
    embedding: Embedding
    blocks: tuple[Block, ...]  # in the order that they run; a layer is usually two
    head: LmHead | PoolingHead | ClassifierHead

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", tuple(self.blocks))

    def replace_blocks(self, kind: type[Block], /, **changes: Any) -> "Architecture":
        """A copy in which every block of this kind has these fields changed."""

        def changed(block: Block) -> Block:
            own = {name: each[block.layer] if isinstance(each, PerLayer) else each for name, each in changes.items()}
            return replace(block, **own)

        return replace(self, blocks=tuple(changed(each) if isinstance(each, kind) else each for each in self.blocks))

    def cache_specs(self, shard: Shard, context: int) -> list[CacheSpec]:
        """Of the blocks that have a cache. A window that no text outgrows frees nothing, and needs no group."""
        specs = (spec for block in self.blocks if (spec := block.cache(shard)) is not None)
        return [
            replace(each, window=None) if isinstance(each, Paged) and (each.window or 0) >= context else each
            for each in specs
        ]

    def adaptable_modules(self) -> dict[str, Linear]:
        """Those that a LoRA adapter may change, by name."""
        return {linear.module: linear for block in self.blocks for linear in block.linears(self.hidden_size)}

    def stacked_tensors(self) -> dict[str, Stacked]:
        return {name: each for block in self.blocks for name, each in block.stacked_tensors(self.hidden_size).items()}

    def tied_tensors(self) -> tuple[str, ...]:
        if not (isinstance(self.head, LmHead) and self.head.tied):
            return ()
        return f"{self.embedding.module}.weight", f"{self.head.module}.weight"

    def check_ranks(self, ranks: int) -> None:
        most, things = min(block.most_ranks() for block in self.blocks)
        if ranks > most:
            raise InvalidRequestError(f"tensor_parallel_size is {ranks}, but the model has {most} {things}")

    def difference(self, other: "Architecture") -> str | None:
        """The name of something in which the two models differ."""
        if self.names != other.names:
            return "family"
        if [type(each) for each in self.blocks] != [type(each) for each in other.blocks]:
            return "layers"
        # A trainer may load the text decoder alone from the same folder.
        return next(_differences(self, replace(other, takes_images=self.takes_images), ""), None)


def _differences(one: Any, other: Any, name: str) -> Iterator[str]:
    if one == other:
        return
    if name == "blocks":
        for block, its in zip(one, other, strict=True):
            yield from _differences(block, its, type(block).__name__)
    elif is_dataclass(one) and type(one) is type(other):
        for field in fields(one):
            yield from _differences(
                getattr(one, field.name), getattr(other, field.name), f"{name}.{field.name}".lstrip(".")
            )
    else:
        yield name
