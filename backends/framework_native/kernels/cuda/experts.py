"""A mixture of experts on the GPU. The host never learns which were chosen, so a graph can replay it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.grouped import Groups
from framework_native.kernels.cuda.matmul_choice import Matmuls
from framework_native.kernels.operations import Activation, Mixture

_FOLD_BLOCK = 1024


class Routed(NamedTuple):
    """The experts that one layer chose."""

    owners: Tensor  # [rows, chosen], counted from `first`
    first: int
    is_selected: bool  # whether its rows are only those that want logits

    def of_logit_rows(self, selected: Tensor) -> Tensor:
        return (self.owners if self.is_selected else self.owners.index_select(0, selected)) + self.first


def run_experts(
    matmuls: Matmuls,
    rows: Tensor,
    scores: Tensor,
    mixture: Mixture,
    activation: Activation,
    on_routed: Callable[[Tensor], object] = lambda owners: None,
) -> Tensor:
    """`on_routed` gets each row's experts, counted from `mixture.first`."""
    count, chosen = scores.shape[1], mixture.chosen
    visits, (held, width, inner_width) = len(rows) * chosen, mixture.mlp_out.weight.shape
    owners, factors = rows.new_empty(visits, dtype=torch.int32), scores.new_empty(visits)
    _route[len(rows),](
        scores,
        mixture.choice_bias,
        mixture.expert_scales,
        owners,
        factors,
        mixture.scale,
        FIRST=mixture.first,
        NORMALISED=mixture.normalised,
        COUNT=count,
        CHOSEN=chosen,
        GROUPS=mixture.groups,
        CHOSEN_GROUPS=mixture.chosen_groups,
        COUNT_BLOCK=triton.next_power_of_2(count),
        CHOSEN_BLOCK=triton.next_power_of_2(chosen),
        num_warps=1,
    )

    on_routed(owners.view(-1, chosen))
    groups = Groups.of(owners, held)
    inner = matmuls.grouped(rows, mixture.mlp_in, groups, rows.new_empty(visits, inner_width), activation)
    results = (rows.new_empty if held == count else rows.new_zeros)(visits, width)
    return matmuls.grouped(inner, mixture.mlp_out, groups, results, factors=factors).view(len(rows), -1)


@triton.jit
def _route(
    scores: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    owners: tl.tensor,
    factors: tl.tensor,
    scale: tl.float32,
    FIRST: tl.constexpr,
    NORMALISED: tl.constexpr,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    COUNT_BLOCK: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr,
) -> None:
    row, experts, places = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT_BLOCK), tl.arange(0, CHOSEN_BLOCK)
    own = tl.load(scores + row * COUNT + experts, mask=experts < COUNT, other=float("-inf"))
    if choice_bias is None:
        weights = tl.exp(own - tl.max(own))
    else:
        weights = tl.sigmoid(own)
        own = weights + tl.load(choice_bias + experts, mask=experts < COUNT, other=0.0)
    # Even a row of NaN, as padding may be, must choose experts that exist.
    left = tl.where(experts < COUNT, tl.where(own > -3e38, own, -3e38), float("-inf"))
    if CHOSEN_GROUPS < GROUPS:
        left = _in_best_groups(left, experts, COUNT // GROUPS, GROUPS, CHOSEN_GROUPS)
    taken, taken_weights = tl.zeros([CHOSEN_BLOCK], tl.int32), tl.zeros([CHOSEN_BLOCK], tl.float32)
    for place in range(CHOSEN):
        best = tl.min(tl.where(left == tl.max(left), experts, COUNT))
        taken = tl.where(places == place, best, taken)
        taken_weights = tl.where(places == place, tl.sum(tl.where(experts == best, weights, 0.0)), taken_weights)
        left = tl.where(experts == best, float("-inf"), left)
    if choice_bias is None:
        taken_weights /= tl.sum(taken_weights if NORMALISED else weights)
    elif NORMALISED:
        taken_weights /= tl.sum(taken_weights) + 1e-20
    if expert_scales is not None:
        taken_weights *= tl.load(expert_scales + taken)
    tl.store(owners + row * CHOSEN + places, taken - FIRST, mask=places < CHOSEN)
    tl.store(factors + row * CHOSEN + places, taken_weights * scale, mask=places < CHOSEN)


@triton.jit
def _in_best_groups(
    merits: tl.tensor, experts: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN: tl.constexpr
) -> tl.tensor:
    """The merits in the groups whose best two add up to the most, and -inf elsewhere."""
    groups, sums = experts // SIZE, tl.full(merits.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, merits, float("-inf"))
        best = tl.max(own)
        second = tl.max(tl.where(experts == tl.min(tl.where(own == best, experts, GROUPS * SIZE)), float("-inf"), own))
        sums = tl.where(groups == group, tl.maximum(best + second, -3e38), sums)
    kept = tl.full(merits.shape, float("-inf"), tl.float32)
    for _ in range(CHOSEN):
        taken = groups == tl.min(tl.where(sums == tl.max(sums), groups, GROUPS))
        kept, sums = tl.where(taken, merits, kept), tl.where(taken, float("-inf"), sums)
    return kept


def fold(rows: Tensor, count: int) -> Tensor:
    """In float32, and from left to right in any batch."""
    width = rows.shape[1] // count
    total = rows.new_empty(len(rows), width, dtype=torch.float32)
    _fold[len(rows), triton.cdiv(width, _FOLD_BLOCK)](rows, total, count, width, _FOLD_BLOCK)
    return total


@triton.jit
def _fold(rows: tl.tensor, total: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for piece in range(COUNT):
        sums += tl.load(rows + (row * COUNT + piece) * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(total + row * WIDTH + columns, sums, mask=columns < WIDTH)
