"""The adapters on a GPU. Each has a slot in tensors that all share, so that one launch serves a mixed batch."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from framework_native.kernels.cuda.grouped import Groups, grouped_matmul
from framework_native.kernels.cuda.weights import Matrix
from framework_native.kernels.weights import LoraDelta

_FEWEST_SLOTS = 2
_RANK_ALIGNMENT = 16


class _Stack(NamedTuple):
    """Ranks that an adapter lacks are zeros, which change none of its bits."""

    down: Tensor  # [slot, ranks, inputs], or for a matrix for each head [slot, head, ranks, inputs]
    up: Tensor  # [slot, outputs, ranks]


class Adapters:
    def __init__(self) -> None:
        self.slots: dict[str, int] = {}  # by digest
        self.capacity = 0
        self._stacks: dict[Matrix, _Stack] = {}

    def add(self, digest: str, deltas: Iterable[LoraDelta]) -> bool:
        """Returns whether any tensor is new, so that graphs no longer see it. If this fails, nothing has changed."""
        slot = min(set(range(len(self.slots) + 1)) - set(self.slots.values()))
        capacity = max(self.capacity, _FEWEST_SLOTS, triton.next_power_of_2(slot + 1))
        given = _by_matrix(deltas)
        stacks = {
            matrix: self._with_room(matrix, capacity, given[matrix].down.shape[-2] if matrix in given else 0)
            for matrix in self._stacks | given
        }
        for matrix, (down, up) in stacks.items():
            down[slot].zero_()
            up[slot].zero_()
            if delta := given.get(matrix):
                down[slot, ..., : delta.down.shape[-2], :].copy_(delta.down)
                up[slot, ..., : delta.down.shape[-2]].copy_(delta.up)
        moved = any(stack is not self._stacks.get(matrix) for matrix, stack in stacks.items())
        self.slots[digest], self.capacity, self._stacks = slot, capacity, stacks
        return moved

    def add_delta(self, outputs: Tensor, inputs: Tensor, matrix: Matrix, groups: Groups) -> None:
        if stack := self._stacks.get(matrix):
            down, up = (each.flatten(0, -3) for each in stack)
            reduced = grouped_matmul(inputs, down, groups, inputs.new_empty(len(inputs), down.shape[1]))
            grouped_matmul(reduced, up, groups, outputs, add=True)

    def add_head_deltas(self, outputs: Tensor, inputs: Tensor, matrices: Matrix, slots: Tensor) -> None:
        """`outputs` and `inputs` have a row for each head of each token, and `slots` one for each token."""
        if matrices in self._stacks:
            heads = matrices.weight.shape[0]
            owners = slots[:, None] * heads + torch.arange(heads, dtype=slots.dtype, device=slots.device)
            self.add_delta(outputs, inputs, matrices, Groups.of(owners.flatten(), self.capacity * heads))

    def _with_room(self, matrix: Matrix, capacity: int, ranks: int) -> _Stack:
        *heads, outputs, inputs = matrix.weight.shape
        empty = functools.partial(torch.empty, dtype=matrix.weight.dtype, device=matrix.weight.device)
        stack = self._stacks.get(matrix) or _Stack(empty(0, *heads, 0, inputs), empty(0, *heads, outputs, 0))
        more_slots = capacity - len(stack.down)
        more_ranks = max(0, ranks + -ranks % _RANK_ALIGNMENT - stack.down.shape[-2])
        if not more_slots and not more_ranks:
            return stack
        outer = *(0, 0) * len(heads), 0, more_slots
        return _Stack(
            functional.pad(stack.down, (0, 0, 0, more_ranks, *outer)),
            functional.pad(stack.up, (0, more_ranks, 0, 0, *outer)),
        )


def _by_matrix(deltas: Iterable[LoraDelta]) -> dict[Matrix, LoraDelta]:
    """Those of a stack's matrices, which come in order, are stacked too."""
    own: dict[Matrix, list[LoraDelta]] = {}
    for delta in deltas:
        own.setdefault(delta.matrix.stack or delta.matrix, []).append(delta)
    return {
        matrix: parts[0]
        if matrix is parts[0].matrix
        else LoraDelta(matrix, torch.stack([each.down for each in parts]), torch.stack([each.up for each in parts]))
        for matrix, parts in own.items()
    }
