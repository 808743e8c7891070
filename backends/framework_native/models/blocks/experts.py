"""A mixture of experts. Each rank holds some of them, whole."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from framework_native.kernels.operations import Activation, Mixture, Operations, Rows
from framework_native.kernels.weights import Norm
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock, Project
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
    gated: bool = True  # otherwise they have no gate_proj
    bias: bool = False  # in the router and in every expert
    interleaved: bool = False  # stacked as [experts, inputs, outputs], with the gate's and up's outputs in turn
    sigmoid: bool = False  # in place of the softmax; the router then has an e_score_correction_bias for the choice
    groups: int = 1  # of neighbouring experts
    chosen_groups: int = 1  # a token's experts come from these: the groups whose best two add up to the most
    routed_scale: float = 1.0  # of the chosen ones' weights
    latent: int | None = None  # the narrower width in which the routed experts work
    latent_projections: tuple[str, str] = ("mixer.fc1_latent_proj", "mixer.fc2_latent_proj")  # to it, and back
    shared: Mlp | None = None  # an expert that every token goes through, after this block's norm
    shared_gate: str | None = None  # a projection to one value, whose sigmoid multiplies that expert's activations

    def linears(self, hidden_size: int) -> list[Linear]:
        """Any latent projections, the shared expert's, and then any gate of it."""
        gate = [Linear.whole(self.module(self.shared_gate), 1, hidden_size)] if self.shared_gate else []
        return [*self._latent_linears(hidden_size), *(self.shared.linears(hidden_size) if self.shared else ()), *gate]

    def stacked_tensors(self, hidden_size: int) -> dict[str, Stacked]:
        """transformers may save each expert's matrices apart, but in memory holds all of a layer's in two tensors."""
        hidden_size = self.latent or hidden_size
        whole, stacked, experts = slice(None), {}, [self._expert(each, hidden_size) for each in range(self.count)]
        halves = (
            [slice(0, None, 2), slice(1, None, 2)] if self.interleaved else [slice(self.size), slice(self.size, None)]
        )
        first = ("gate_up_proj", 2 * self.size, halves) if self.gated else ("up_proj", self.size, [whole])
        for (name, outputs, places), inputs, own in (
            (first, hidden_size, slice(-1)),
            (("down_proj", hidden_size, [whole]), self.size, slice(-1, None)),
        ):
            weights: dict[str, tuple[int | slice, ...]] = {}
            biases: dict[str, tuple[int | slice, ...]] = {}
            for expert, linears in enumerate(experts):
                for linear, place in zip(linears[own], places, strict=True):
                    weights[f"{linear.module}.weight"] = (expert, whole, place) if self.interleaved else (expert, place)
                    biases[f"{linear.module}.bias"] = expert, place
            shape = (inputs, outputs) if self.interleaved else (outputs, inputs)
            stacked[self.module(f"{self.experts}.{name}")] = Stacked((self.count, *shape), weights)
            if self.bias:
                stacked[self.module(f"{self.experts}.{name}_bias")] = Stacked((self.count, outputs), biases)
        return stacked

    def most_ranks(self) -> tuple[int, str]:
        own = self.count, "experts"
        return own if self.shared is None else min(own, self.shared.most_ranks())

    def load(self, loader: Loader) -> LoadedBlock:
        hidden_size, norm = loader.model.hidden_size, self.load_norm(loader, self.norm)
        route, combine = self._halves(loader, self._load_mixture(loader), norm)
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

    def _load_mixture(self, loader: Loader) -> Mixture:
        hidden_size, held, gate_ups, downs = loader.model.hidden_size, loader.shard.part(self.count), [], []
        for expert in range(self.count):
            *first, down = self._expert(expert, self.latent or hidden_size)
            if expert in held:
                gate_ups.append(loader.matrix(first, self.gated))
                downs.append(loader.matrix([down]))
                continue
            for linear in (*first, down):
                loader.skip(f"{linear.module}.weight", *linear.saved_shape)
                if linear.biased:
                    loader.skip(f"{linear.module}.bias", linear.shape[0])
        module, choice_bias = self.module(self.router), None
        router = loader.matrix([Linear.whole(module, self.count, hidden_size, self.bias)])
        loader.slots.by_name[f"{module}.weight"].widened = True
        if self.sigmoid:
            choice_bias = loader.vector(f"{module}.e_score_correction_bias", (self.count,), lambda saved: saved)
        return Mixture(
            router=router,
            chosen=self.chosen,
            normalised=self.normalised,
            first=held.start,
            mlp_in=loader.kernels.stack(gate_ups),
            mlp_out=loader.kernels.stack(downs),
            choice_bias=choice_bias,
            groups=self.groups,
            chosen_groups=self.chosen_groups,
            scale=self.routed_scale,
            latent=loader.matrix(self._latent_linears(hidden_size)[:1]) if self.latent else None,
        )

    def _halves(
        self, loader: Loader, mixture: Mixture, norm: Norm | None
    ) -> tuple[Callable[[ForwardPass, Rows], Rows], Project]:
        """Up to the chosen experts' results, and their sum."""
        shard, activation = loader.shard, self.activation

        def route(forward: ForwardPass, hidden: Rows) -> Rows:
            return forward.operations.experts(hidden, mixture, norm, activation)

        def combine(operations: Operations, results: Rows, residual: Rows | None) -> Rows:
            if shard.splits_sums:
                return operations.all_reduce(operations.fold(results, mixture.chosen), residual)
            if shard.ranks > 1:  # exact: one rank has each expert's result, and the rest add zeros
                results = operations.all_reduce(results)
            return operations.fold(results, mixture.chosen, residual)

        if self.latent is None:
            return route, combine
        widen = loader.matrix(self._latent_linears(loader.model.hidden_size)[1:])  # whole on every rank

        def combine_and_widen(operations: Operations, results: Rows, residual: Rows | None) -> Rows:
            return operations.linear(combine(operations, results, None), widen, residual=residual)

        return route, combine_and_widen

    def _latent_linears(self, hidden_size: int) -> list[Linear]:
        if self.latent is None:
            return []
        narrow, widen = map(self.module, self.latent_projections)
        return [Linear.whole(narrow, self.latent, hidden_size), Linear.whole(widen, hidden_size, self.latent)]

    def _expert(self, number: int, hidden_size: int) -> list[Linear]:
        """Any gate, up, and down."""
        shapes = {"gate": (self.size, hidden_size), "up": (self.size, hidden_size), "down": (hidden_size, self.size)}
        return [
            Linear.whole(self.module(f"{self.experts}.{number}.{name}_proj"), *shape, self.bias, self.interleaved)
            for name, shape in shapes.items()
            if self.gated or name != "gate"
        ]


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(Experts):
    """Gemma 4's. Router, experts and dense MLP each norm their own input, and the last two their results."""

    shared: Mlp
    norm: str | None = "pre_feedforward_layernorm_2"
    router: str = "router.proj"
    experts: str = "experts"

    def load(self, loader: Loader) -> LoadedBlock:
        hidden_size, dense = loader.model.hidden_size, self.shared
        mixture = replace(
            self._load_mixture(loader),
            router_norm=loader.norm(self.module("router.norm"), hidden_size, factor=hidden_size**-0.5),
            expert_scales=loader.vector(self.module("router.per_expert_scale"), (self.count,), lambda saved: saved),
        )
        route, combine = self._halves(loader, mixture, self.load_norm(loader, self.norm))
        expand, project = dense.load_halves(loader, dense.load_norm(loader, dense.norm))
        dense_norm, routed_norm = (self.load_norm(loader, f"post_feedforward_layernorm_{each}") for each in (1, 2))
        out_norm = self.load_norm(loader, self.out_norm)

        def add_both(operations: Operations, results: Rows, hidden: Rows) -> Rows:
            own = operations.norm(project(operations, expand(operations, hidden), None), dense_norm)
            both = operations.norm(combine(operations, results, None), routed_norm, own)
            return operations.norm(both, out_norm, hidden)

        return LoadedBlock(route, add_both)
