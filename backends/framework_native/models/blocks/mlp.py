"""The dense feed-forward block."""

from collections.abc import Callable
from dataclasses import dataclass

from framework_native.kernels.operations import Activation, Operations, Rows
from framework_native.kernels.weights import Norm
from framework_native.models.blocks.block import Block, LoadedBlock, Project, load_projection
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    """down(activation(gate(x)) * up(x)), or without a gate down(activation(up(x)))."""

    size: int
    activation: Activation
    norm: str | None = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"  # the same as `up` where one module holds the gate, then up
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    bias: bool = False
    transposed: bool = False  # its matrices are saved as [inputs, outputs]

    def linears(self, hidden_size: int) -> list[Linear]:
        """Any gate, up, and down."""

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return Linear.whole(self.module(name), outputs, inputs, self.bias, self.transposed)

        if self.gate == self.up:
            first = linear(self.up, 2 * self.size, hidden_size).split(self.size, self.size)
        else:
            first = [linear(name, self.size, hidden_size) for name in (self.gate, self.up) if name is not None]
        return [*first, linear(self.down, hidden_size, self.size)]

    def most_ranks(self) -> tuple[int, str]:
        return self.size, "units in an MLP"

    def load(self, loader: Loader) -> LoadedBlock:
        expand, project = self.load_halves(loader, self.load_norm(loader, self.norm))
        return LoadedBlock(
            lambda forward, hidden: expand(forward.operations, hidden), self.load_output(loader, project)
        )

    def load_halves(self, loader: Loader, norm: Norm | None) -> tuple[Callable[[Operations, Rows], Rows], Project]:
        """Up to its activations, and from them. They read none of its own norms."""
        *first, down = self.linears(loader.model.hidden_size)
        activation = self.activation
        gate_up = loader.matrix([each.with_outputs(loader.shard.part(self.size)) for each in first], len(first) == 2)

        def expand(operations: Operations, hidden: Rows) -> Rows:
            return operations.linear(hidden, gate_up, norm=norm, activation=activation)

        return expand, load_projection(loader, down, loader.shard.parts(self.size))
