"""A checkpoint's linear modules, and the parts of them that a rank holds."""

from dataclasses import dataclass, replace

import torch

from framework_native.kernels.quantised import QuantisedWeight
from framework_native.kernels.weights import Part, Weight


@dataclass(frozen=True)
class Linear:
    """A linear module or a table, or some of its outputs and inputs."""

    module: str
    shape: tuple[int, int]  # the whole module's outputs and inputs
    outputs: range
    inputs: range
    biased: bool
    transposed: bool  # saved as [inputs, outputs]
    reversed: bool = False  # it maps the module's outputs back to its inputs, and `shape` is in that order

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int, biased: bool = False, transposed: bool = False) -> "Linear":
        return cls(module, (outputs, inputs), range(outputs), range(inputs), biased, transposed)

    @property
    def saved_shape(self) -> tuple[int, int]:
        return self.shape[::-1] if self.transposed else self.shape

    def with_outputs(self, kept: range) -> "Linear":
        return replace(self, outputs=self.outputs[kept.start : kept.stop])

    def split(self, *sizes: int) -> list["Linear"]:
        """The projections that a fused module holds one after another."""
        return [self.with_outputs(range(sum(sizes[:at]), sum(sizes[: at + 1]))) for at in range(len(sizes))]

    def own_outputs(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.outputs.start : self.outputs.stop]

    def own_inputs(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:, self.inputs.start : self.inputs.stop]

    def own_weight(self, saved: torch.Tensor | QuantisedWeight) -> Part:
        if isinstance(saved, QuantisedWeight):
            if self.reversed:  # its groups would run across the sums, so it is widened
                values = saved.rows(slice(self.inputs.start, self.inputs.stop)).values()
                return Weight("float32", self.own_outputs(values.T), was_quantised=True)
            assert len(self.inputs) == saved.inputs, "ranks split a quantised model by outputs alone"
            return saved.rows(slice(self.outputs.start, self.outputs.stop))
        return Weight.of(saved.T if self.transposed else saved).part(self.outputs, self.inputs)
