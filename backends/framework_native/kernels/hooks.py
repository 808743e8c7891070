"""A step's hooks on the residual stream, and running them where the stream is in the host's memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from framework_native.kernels.operations import Rows

AfterLayer: TypeAlias = Callable[[int, Rows], Rows]  # from a layer's number and its output to the stream that goes on


class LayerHook(NamedTuple):
    """What happens to the step's rows after one layer."""

    edits: Sequence[tuple[Any, list[int]]]  # in order: a ResidualEdit, and the rows that get it
    reads: list[int]  # the rows that are then read


class HostHooks:
    """Hooks hold for one step."""

    def __init__(self) -> None:
        self.planned: Mapping[int, LayerHook] = {}
        self.activations: dict[int, Any] = {}

    def run(self, layer: int, stream: Any) -> None:
        """`stream` is a NumPy view of all the step's rows after this layer."""
        if (hook := self.planned.get(layer)) is not None:
            for edit, rows in hook.edits:
                stream[rows] = edit.apply(stream[rows])
            if hook.reads:
                self.activations[layer] = stream[hook.reads]
