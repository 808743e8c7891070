"""Where each of a model's tensors went in the kernels' layout, so that it can be replaced or adapted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from framework import InvalidRequestError
from framework.backend import require_memory, unknown_name
from framework_native.kernels.weights import Kernels, LoraDelta, Matrix
from framework_native.models.entry import Entry, LowRank
from framework_native.models.linear import Linear


@dataclass
class Slot:
    shape: tuple[int, ...]
    writes: list[Callable[[torch.Tensor], None]] = field(default_factory=list)  # none where this rank holds none of it
    matrices: list[Matrix] = field(default_factory=list)  # that hold some of it
    widened: bool = False  # transformers may hold it in float32, whatever the model's dtype


@dataclass
class Slots:
    kernels: Kernels
    # The 16-bit dtype that `auto` chose because it kept the weights exact. With others, it would not have.
    only_dtype: torch.dtype | None
    by_name: dict[str, Slot] = field(default_factory=dict)  # tied tensors share one
    matrices: list[tuple[Matrix, Sequence[Linear]]] = field(default_factory=list)
    _restore: Callable[[], None] | None = None  # while the matrices' memory is given back

    def release(self) -> None:
        """Gives the matrices' memory back. The next update must have them all."""
        self._restore = self._restore or self.kernels.release([matrix for matrix, _ in self.matrices])

    def update(self, entries: Mapping[str, Entry]) -> int:
        """Checks everything, and only then writes. Returns by how many bytes the weights grew."""
        chosen: dict[int, tuple[Slot, Entry]] = {}
        for name, entry in entries.items():
            slot = self._checked_slot(name, entry)
            _, twin = chosen.setdefault(id(slot), (slot, entry))
            if twin is not entry and not twin.has_values_of(entry):
                raise InvalidRequestError(
                    f"{twin.key} and {entry.key} are tied in this model, but were given different values"
                )
        for name, slot in self.by_name.items() if self._restore else ():
            if len(slot.shape) == 2 and id(slot) not in chosen:
                raise InvalidRequestError(
                    f"after sleep(level=2) an update needs the whole model, and {name} is missing"
                )
        grown: dict[int, int] = {}
        for slot, entry in chosen.values():
            for matrix in slot.matrices:
                if growth := self.kernels.growth(matrix, entry.readable_dtype()):
                    grown[id(matrix)] = growth
        if grown:  # a matrix is held twice while it is widened
            needed = sum(grown.values()) + max(grown.values())
            require_memory(needed, "keeping the new weights in float32", "give them in the checkpoint's dtype")

        with torch.inference_mode():  # in which the engine's own tensors may have been made
            if self._restore:
                self._restore()
                self._restore = None
            for slot, entry in chosen.values():
                tensor = entry.read()
                for write in slot.writes:
                    write(tensor)
        return sum(grown.values())

    def lora_deltas(self, adapter: Mapping[str, LowRank]) -> Iterator[LoraDelta]:
        """One for each matrix. Each module in it has ranks of its own, for which the others' outputs get zeros."""
        for matrix, linears in self.matrices:
            modules = [module for module in dict.fromkeys(each.module for each in linears) if module in adapter]
            if not modules:
                continue
            downs, ups = [], []
            for module in modules:
                down, up = adapter[module]
                if linears[0].reversed:
                    down, up = up.T, down.T
                parts = [
                    each.own_outputs(up) if each.module == module else up.new_zeros(len(each.outputs), len(down))
                    for each in linears
                ]
                downs.append(linears[0].own_inputs(down))
                ups.append(torch.cat(parts))
            yield LoraDelta(matrix, torch.cat(downs).contiguous(), torch.cat(ups, dim=1).contiguous())

    def _stays_exact(self, slot: Slot, entry: Entry) -> bool:
        return slot.widened and torch.equal(values := entry.read(), values.to(self.only_dtype).to(values.dtype))

    def _checked_slot(self, name: str, entry: Entry) -> Slot:
        if (slot := self.by_name.get(name)) is None:
            complaint = unknown_name("tensor", name, self.by_name).partition("; choose from")[0]
            raise InvalidRequestError(complaint.replace(repr(name), repr(entry.key), 1))
        if entry.shape != slot.shape:
            raise InvalidRequestError(f"{entry.key} is {entry.shape}, but the model's is {slot.shape}")
        dtype = entry.readable_dtype()
        if len(slot.shape) == 2 and self.only_dtype not in (None, dtype) and not self._stays_exact(slot, entry):
            given, own = (str(each).removeprefix("torch.") for each in (dtype, self.only_dtype))
            raise InvalidRequestError(
                f"{entry.key} is {given}, which this engine's {own} would round; "
                f"load it with dtype=float32 to keep new weights exact, or with dtype={own} to have them rounded"
            )
        return slot
