"""What the formats share: taking saved tensors with their headers checked, and bringing them to one form."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from framework import LoadError
from framework_native.kernels.quantised import Factors, Levels, QuantisedWeight
from framework_native.models.entry import Entry, Reader

FLOATS = ("float32", "float16", "bfloat16")
_SAFETENSORS_NAMES = {
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}

Block = tuple[int, int]  # the outputs and the inputs that share a scale
ALL = 2**62  # a block's side that spans any matrix
BY_TENSOR, BY_CHANNEL = (ALL, ALL), (1, ALL)


def damaged(key: str, why: str) -> LoadError:
    return LoadError(f"the checkpoint is damaged: {key} {why}")


def dtype_name(entry: Entry) -> str:
    name = str(entry.dtype).removeprefix("torch.")
    return _SAFETENSORS_NAMES.get(name, name)


class Saved:
    """A checkpoint's tensors, less those that a format has taken."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.left = {entry.key: entry for entry in entries}

    def stems(self, ending: str) -> list[str]:
        return [key.removesuffix(ending) for key in self.left if key.endswith(ending)]

    def take(self, key: str, dtypes: Collection[str], shape: Sequence[int | None] | None = None) -> Entry:
        """A side that is None may have any length."""
        if (entry := self.left.pop(key, None)) is None:
            raise damaged(key, "is missing")
        if dtype_name(entry) not in dtypes:
            raise damaged(key, f"is {dtype_name(entry)}, not {' or '.join(dtypes)}")
        if 0 in entry.shape:
            raise damaged(key, "is empty")
        if shape is not None and not (
            len(shape) == len(entry.shape) and all(a in (None, b) for a, b in zip(shape, entry.shape, strict=True))
        ):
            wanted = ", ".join("any" if side is None else str(side) for side in shape)
            raise damaged(key, f"is {entry.shape}, not ({wanted})")
        return entry

    def drop_activation_scales(self) -> None:
        """They say how to round activations and the KV cache, which stay in the engine's dtype."""
        sides = ("input", "output", "activation", "kv", "q", "k", "v", "prob")
        endings = tuple(f"{mark}{side}_{kind}" for mark in "._" for side in sides for kind in ("scale", "zero_point"))
        self.left = {key: entry for key, entry in self.left.items() if not key.endswith(endings)}


class Format(NamedTuple):
    name: str
    entries: Callable[[Saved], Iterator[Entry]]  # of the quantised matrices, whose tensors it takes
    not_rounded: tuple[str, ...] = ()  # what the checkpoint asks to have rounded as well


class Grid(NamedTuple):
    """How a matrix's scales lie over it."""

    outputs: int
    inputs: int
    height: int
    width: int

    @classmethod
    def of(cls, outputs: int, inputs: int, block: Block) -> "Grid":
        return cls(outputs, inputs, min(block[0], outputs), min(block[1], inputs))

    @classmethod
    def find(cls, key: str, shape: Sequence[int], outputs: int, inputs: int, blocks: Iterable[Block]) -> "Grid":
        """The one of the config's blocks that gives the scales this shape. Its sides of 1 may be left out."""
        grids = {cls.of(outputs, inputs, block) for block in blocks}
        fitting = [grid for grid in grids if grid.shape == (*shape, 1, 1)[: max(2, len(shape))]]
        if len(fitting) != 1:
            wanted = " or ".join(str(each) for each in sorted({grid.shape for grid in grids}))
            raise damaged(key, f"has {tuple(shape)} scales, and config.json gives it {wanted}")
        return fitting[0]

    @property
    def shape(self) -> tuple[int, int]:
        return -(-self.outputs // self.height), -(-self.inputs // self.width)

    def by_output(self, values: Tensor) -> Tensor:
        return values.reshape(self.shape).repeat_interleave(self.height, 0)[: self.outputs]

    def entry(self, key: str, reader: Reader, bits: int, group_bytes: int, *experts: int) -> Entry:
        """`group_bytes` is what a group's scale and zero take."""
        stored_bits = bits + 8 * group_bytes * self.shape[1] / self.inputs
        return Entry(reader, key, torch.float32, (*experts, self.outputs, self.inputs), stored_bits=stored_bits)

    def weight(
        self,
        key: str,
        codes: Tensor,
        bits: int,
        levels: Levels,
        scales: Tensor,
        zeros: int | Tensor = 0,
        groups: Entry | None = None,
    ) -> QuantisedWeight:
        """`groups` gives each input's group, where a tool has taken the inputs in an order of its own."""
        if not scales.isfinite().all():
            raise damaged(key, "has a scale that is not a finite number")
        if isinstance(zeros, Tensor):
            lowest, highest = map(int, zeros.aminmax())
            zeros = lowest if lowest == highest else self.by_output(zeros.to(torch.int16))
        order, in_turn = None, torch.arange(self.inputs) // self.width
        if groups is not None and not torch.equal(numbers := groups.read().long(), in_turn):
            ordered, order = numbers.sort(stable=True)
            if not torch.equal(ordered, in_turn):
                raise damaged(key, f"has a g_idx that does not put {self.width} inputs in each group")
            codes = codes[:, order]
        return QuantisedWeight(codes, bits, levels, self.width, Factors(self.by_output(scales)), zeros, order=order)


def scale_bytes(scales: Entry) -> int:
    return 4 if scales.dtype == torch.float32 else 2


def fields(words: Tensor, bits: int, high_first: bool = False) -> Tensor:
    """Each row's fields of 4 or 8 bits, from the lowest of each word up."""
    whole = words.contiguous().view(torch.uint8)
    if bits == 8:
        return whole
    low, high = whole & 15, whole >> 4
    return torch.stack((high, low) if high_first else (low, high), -1).flatten(-2)


def powers_of_two(exponents: Tensor) -> Tensor:
    """Of E8M0 bytes, all of which bfloat16 holds."""
    return exponents.view(torch.float8_e8m0fnu).float().bfloat16()
