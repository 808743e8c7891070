"""What a request reads from the residual stream and does to it, worked out once for every backend."""

import bisect
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from framework.contract.activations import Positions, Steering
from framework.contract.errors import InvalidRequestError
from framework.contract.requests import RequestConfig

_Floats: TypeAlias = Any  # a float32 NumPy array; NumPy is slow to import, and only some requests need it


class ResidualShape(NamedTuple):
    layers: int
    width: int


class PositionSet(NamedTuple):
    ascending: range | list[int]

    def within(self, start: int, end: int) -> Sequence[int]:
        if isinstance(positions := self.ascending, range):
            return range(max(start, positions.start), min(end, positions.stop))
        return positions[bisect.bisect_left(positions, start) : bisect.bisect_left(positions, end)]


class ResidualEdit(NamedTuple):
    """Adds `vector`. With a `direction`, it adds that much of it for each unit of the stream along the direction."""

    vector: Any
    direction: Any = None

    def apply(self, rows: Any) -> Any:
        """To float32 rows, in NumPy or torch as the edit's own arrays are. A row's bits depend on no other row."""
        if self.direction is None:
            return rows + self.vector
        terms = rows * self.direction
        while (width := terms.shape[1]) > 1:  # a library's sum may pick its order by the number of rows
            halves = terms[:, : width // 2] + terms[:, width - width // 2 :]
            if width % 2:
                halves[:, 0] += terms[:, width // 2]
            terms = halves
        return rows + terms * self.vector


class PlacedEdit(NamedTuple):
    edit: ResidualEdit
    layers: Sequence[int]
    positions: PositionSet


@dataclass(frozen=True)
class ResidualHooks:
    """A layer's edits are made in order, and then it is read."""

    edits: Sequence[PlacedEdit]
    read_layers: Sequence[int]
    read_positions: PositionSet
    prompt_length: int
    shape: ResidualShape

    def cache_keys(self) -> Iterator[tuple[int, bytes]]:
        """What keys and values depend on, each with the position from which it does: edits starting and ending."""
        for number, ((vector, direction), layers, (positions,)) in enumerate(self.edits):
            content = (
                b"%d%a" % (number, layers) + vector.tobytes() + (b"" if direction is None else direction.tobytes())
            )
            digest = hashlib.sha256(content).digest()
            if isinstance(positions, range):
                yield from ((positions.start, b"from" + digest), (positions.stop, b"until" + digest))
            else:
                yield from ((position, b"at" + digest) for position in positions)


def residual_hooks(config: RequestConfig, shape: ResidualShape, prompt_length: int) -> ResidualHooks:
    """`config` has its `max_tokens`."""
    end = prompt_length + max((config.max_tokens or 0) - 1, 0)  # the last token is never run
    edits = [
        PlacedEdit(
            _edit(each, shape.width),
            _layers(each.layers, shape.layers),
            _positions(each.positions, prompt_length, end),
        )
        for each in config.steering or ()
    ]
    if (wanted := config.activations) is None:
        return ResidualHooks(edits, (), PositionSet([]), prompt_length, shape)
    layers, positions = _layers(wanted.layers, shape.layers), _positions(wanted.positions, prompt_length, end)
    return ResidualHooks(edits, layers, positions, prompt_length, shape)


@functools.lru_cache(maxsize=512)  # a batch's requests share their steering
def _edit(steering: Steering, width: int) -> ResidualEdit:
    import numpy as np

    if len(steering.vector) != width:
        raise InvalidRequestError(
            f"a steering vector has {len(steering.vector)} numbers, and the hidden size is {width}"
        )
    vector = np.array(steering.vector)
    if steering.mode == "add":
        return ResidualEdit((vector * steering.scale).astype(np.float32))
    vector /= np.sqrt(np.square(vector).sum())
    return ResidualEdit((vector * -steering.scale).astype(np.float32), vector.astype(np.float32))


def _layers(given: Iterable[int], count: int) -> list[int]:
    for layer in given:
        if not -count <= layer < count:
            raise InvalidRequestError(f"there is no layer {layer}: the model's run from 0 to {count - 1}")
    return sorted({layer % count for layer in given})


def _positions(given: Positions, prompt_length: int, end: int) -> PositionSet:
    if isinstance(given, str):
        start, stop = prompt_length if given == "output" else 0, prompt_length if given == "prompt" else sys.maxsize
        return PositionSet(range(start, stop))
    for position in given:
        if not -prompt_length <= position < end:
            raise InvalidRequestError(
                f"there is no position {position}: the prompt has {prompt_length} tokens, and at most {end} are run"
            )
    return PositionSet(sorted({position + prompt_length if position < 0 else position for position in given}))


class ActivationLog:
    """A position that runs again, after a preemption or a rejected draft token, replaces what it had."""

    def __init__(self, hooks: ResidualHooks) -> None:
        self._hooks = hooks
        self._in_prompt = hooks.read_positions.within(0, hooks.prompt_length)
        self._prompt: dict[int, _Floats] = {}  # by layer; the choices share it
        self._output: dict[tuple[int, int, int], _Floats] = {}  # by choice, layer and position

    def record(self, choice: int, layer: int, positions: Sequence[int], rows: _Floats) -> None:
        """`positions` are some consecutive ones of the hooks' `read_positions`."""
        import numpy as np

        if count := bisect.bisect_left(positions, self._hooks.prompt_length):
            if layer not in self._prompt:
                self._prompt[layer] = np.empty((len(self._in_prompt), rows.shape[1]), np.float32)
            first = bisect.bisect_left(self._in_prompt, positions[0])
            self._prompt[layer][first : first + count] = rows[:count]
        for position, row in zip(positions[count:], rows[count:], strict=True):
            self._output[choice, layer, position] = row.copy()

    def fields(self, choice: int, token_count: int, config: RequestConfig) -> dict[str, Any]:
        """Those of a choice that has ended, with layers and positions as the request lists them."""
        import numpy as np

        assert config.activations is not None
        hooks, asked, start = self._hooks, config.activations.positions, self._hooks.prompt_length
        in_output = hooks.read_positions.within(start, start + token_count - 1)
        positions, order = [*self._in_prompt, *in_output], None
        if not isinstance(asked, str):
            places = {position: place for place, position in enumerate(positions)}
            positions = [at for each in asked if (at := each + start if each < 0 else each) in places]
            order = [places[position] for position in positions]
        arrays = {}
        for name in config.activations.layers:
            layer = name % hooks.shape.layers
            rows = self._prompt.get(layer, np.empty((0, hooks.shape.width), np.float32))
            if in_output or config.n > 1:
                rows = np.vstack([rows, *(self._output[choice, layer, position] for position in in_output)])
            arrays[name] = rows if order is None else rows[order]
        return {"activations": arrays, "activation_positions": positions}
