"""What every block of a layer has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, TypeAlias

from framework_native.kernels.operations import Operations, Rope, Rows
from framework_native.kernels.weights import Matrix, Norm
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader
from framework_native.models.names import Stacked
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import CacheSpec


@dataclass
class ForwardPass:
    """What the blocks share while they run once."""

    operations: Operations
    kept: dict[Hashable, Rows] = field(default_factory=dict)  # what a block leaves for later ones
    selected: bool = False  # only the rows that want logits are left
    _angles: dict[Rope, Rows] = field(default_factory=dict)

    def select(self, *rows: Rows) -> list[Rows]:
        self.selected, self.kept = True, {name: self.operations.select(each) for name, each in self.kept.items()}
        return [self.operations.select(each) for each in rows]

    def angles(self, rope: Rope | None) -> Rows | None:
        if rope is not None and rope not in self._angles:
            self._angles[rope] = self.operations.angles(rope)
        return rope and self._angles[rope]


class LoadedBlock(NamedTuple):
    """A block's two halves. Only the first may use a cache, so rows that nobody reads can be dropped between them."""

    inner: Callable[[ForwardPass, Rows], Rows]  # from the residual stream to the block's inner activations
    output: Callable[[Operations, Rows, Rows], Rows]  # from those and the residual stream to the new stream


# From a block's inner activations and any residual, to the block's result plus that residual.
Project: TypeAlias = Callable[[Operations, Rows, Rows | None], Rows]


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """Adds out_norm(something of norm(stream)) to the residual stream. Its modules' names come after `prefix`."""

    layer: int
    prefix: str = "layers.{}."  # with a place for the layer's number
    norm: str | None
    out_norm: str | None = None
    out_scale: float = 1.0  # multiplies what it adds
    parallel: bool = False  # it reads the stream as the block before it did
    follows_layer: ClassVar[bool] = False  # it acts on its layer's output, so after activations are read or steered

    def cache(self, shard: Shard) -> CacheSpec | None:
        """What it keeps of a sequence on this rank."""
        return None

    def linears(self, hidden_size: int) -> Sequence[Linear]:
        """The modules that a LoRA adapter may change."""
        return ()

    def stacked_tensors(self, hidden_size: int) -> Mapping[str, Stacked]:
        return {}

    @abstractmethod
    def most_ranks(self) -> tuple[int, str]:
        """How many things it can share out among ranks, and what they are called."""

    @abstractmethod
    def load(self, loader: Loader) -> LoadedBlock: ...

    def module(self, name: str) -> str:
        return self.prefix.format(self.layer) + name

    def load_norm(self, loader: Loader, name: str | None, width: int | None = None) -> Norm | None:
        return None if name is None else loader.norm(self.module(name), width or loader.model.hidden_size)

    def load_output(self, loader: Loader, project: Project) -> Callable[[Operations, Rows, Rows], Rows]:
        """The projection adds the residual itself, which saves a pass, unless a norm or a scale comes between."""
        if self.out_norm is not None:
            norm = loader.norm(self.module(self.out_norm), loader.model.hidden_size, factor=self.out_scale)
            return lambda operations, inner, hidden: operations.norm(project(operations, inner, None), norm, hidden)
        if self.out_scale != 1:
            scale = loader.constant(self.out_scale)
            return lambda operations, inner, hidden: operations.scale(project(operations, inner, None), scale, hidden)
        return project


def load_projection(loader: Loader, linear: Linear, inputs: Sequence[range]) -> Project:
    """A matmul that ends a block. `inputs` has the columns of its input that each rank computed."""
    shard, matrix = loader.shard, _load_projection_matrix(loader, linear, inputs[loader.shard.rank])
    input_widths, output_widths = [len(each) for each in inputs], shard.widths(len(linear.outputs))

    def project(operations: Operations, inner: Rows, residual: Rows | None) -> Rows:
        if shard.ranks == 1:
            return operations.linear(inner, matrix, residual=residual)
        if shard.splits_sums:
            return operations.all_reduce(operations.linear(inner, matrix), residual)
        own = operations.linear(operations.all_gather(inner, input_widths), matrix)
        return operations.all_gather(own, output_widths, residual)

    return project


def _load_projection_matrix(loader: Loader, linear: Linear, own_inputs: range) -> Matrix:
    if not loader.shard.splits_sums:
        return loader.matrix([linear.with_outputs(loader.shard.part(len(linear.outputs)))])
    if linear.biased and loader.shard.rank:  # the first rank adds it
        loader.skip(f"{linear.module}.bias", len(linear.outputs))
        linear = replace(linear, biased=False)
    return loader.matrix([replace(linear, inputs=own_inputs)])
