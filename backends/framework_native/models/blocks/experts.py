"""A mixture of experts. Each rank holds some of them, whole."""

from dataclasses import dataclass

from framework_native.kernels.operations import Activation, Mixture, Operations, Rows
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader
from framework_native.models.names import Stacked


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    count: int
    chosen: int  # for each token
    size: int  # of each one's MLP
    normalised: bool  # the chosen ones' weights add up to 1
    activation: Activation
    norm: str | None = "post_attention_layernorm"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"  # each, after its number, has a gate_proj, an up_proj and a down_proj
    shared: Mlp | None = None  # an expert that every token goes through, after this block's norm
    shared_gate: str | None = None  # a projection to one value, whose sigmoid multiplies that expert's activations

    def linears(self, hidden_size: int) -> list[Linear]:
        """The shared expert's, and then any gate of it."""
        gate = [Linear.whole(self.module(self.shared_gate), 1, hidden_size)] if self.shared_gate else []
        return [*self.shared.linears(hidden_size), *gate] if self.shared else []

    def stacked_tensors(self, hidden_size: int) -> dict[str, Stacked]:
        """transformers saves each expert's matrices apart, but in memory holds all of a layer's in two tensors."""
        gate_ups: dict[str, tuple[int, slice]] = {}
        downs = {}
        for expert in range(self.count):
            gate, up, down = (f"{each.module}.weight" for each in self._expert(expert, hidden_size))
            gate_ups |= {gate: (expert, slice(self.size)), up: (expert, slice(self.size, None))}
            downs[down] = expert, slice(None)
        return {
            self.module(f"{self.experts}.gate_up_proj"): Stacked((self.count, 2 * self.size, hidden_size), gate_ups),
            self.module(f"{self.experts}.down_proj"): Stacked((self.count, hidden_size, self.size), downs),
        }

    def most_ranks(self) -> tuple[int, str]:
        own = self.count, "experts"
        return own if self.shared is None else min(own, self.shared.most_ranks())

    def load(self, loader: Loader) -> LoadedBlock:
        shard, hidden_size = loader.shard, loader.model.hidden_size
        held, gate_ups, downs = shard.part(self.count), [], []
        for expert in range(self.count):
            gate, up, down = self._expert(expert, hidden_size)
            if expert in held:
                gate_ups.append(loader.matrix([gate, up], gated=True))
                downs.append(loader.matrix([down]))
            else:
                for linear in (gate, up, down):
                    loader.skip(f"{linear.module}.weight", *linear.saved_shape)
        mixture = Mixture(
            router=loader.matrix([Linear.whole(self.module(self.router), self.count, hidden_size)]),
            chosen=self.chosen,
            normalised=self.normalised,
            first=held.start,
            mlp_in=loader.kernels.stack(gate_ups),
            mlp_out=loader.kernels.stack(downs),
        )
        norm, activation = self.load_norm(loader, self.norm), self.activation

        def route(forward: ForwardPass, hidden: Rows) -> Rows:
            return forward.operations.experts(hidden, mixture, norm, activation)

        def combine(operations: Operations, results: Rows, residual: Rows | None) -> Rows:
            if shard.splits_sums:
                return operations.all_reduce(operations.fold(results, mixture.chosen), residual)
            if shard.ranks > 1:  # exact: one rank has each expert's result, and the rest add zeros
                results = operations.all_reduce(results)
            return operations.fold(results, mixture.chosen, residual)

        if self.shared is None:
            return LoadedBlock(route, self.load_output(loader, combine))
        expand, project = self.shared.load_halves(loader, norm)
        gate = loader.matrix(self.linears(hidden_size)[-1:]) if self.shared_gate else None

        def combine_both(operations: Operations, both: Rows, residual: Rows | None) -> Rows:
            results, shared = both
            return combine(operations, results, project(operations, shared, residual))

        output = self.load_output(loader, combine_both)

        def share(operations: Operations, results: Rows, hidden: Rows) -> Rows:
            shared = expand(operations, hidden)
            if gate is not None:
                shared = operations.gate(shared, operations.linear(hidden, gate, norm=norm))
            return output(operations, (results, shared), hidden)

        return LoadedBlock(route, share)

    def _expert(self, number: int, hidden_size: int) -> tuple[Linear, Linear, Linear]:
        module = self.module(f"{self.experts}.{number}")
        return (
            Linear.whole(f"{module}.gate_proj", self.size, hidden_size),
            Linear.whole(f"{module}.up_proj", self.size, hidden_size),
            Linear.whole(f"{module}.down_proj", hidden_size, self.size),
        )
