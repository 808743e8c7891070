"""A mixture of experts on the GPU. The host never learns which were chosen, so a graph can replay it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.grouped import Groups
from framework_native.kernels.cuda.matmul_choice import Matmuls
from framework_native.kernels.operations import Activation, Mixture

_FOLD_BLOCK = 1024


def run_experts(matmuls: Matmuls, rows: Tensor, scores: Tensor, mixture: Mixture, activation: Activation) -> Tensor:
    count, chosen = scores.shape[1], mixture.chosen
    visits, (held, width, inner_width) = len(rows) * chosen, mixture.mlp_out.weight.shape
    owners, factors = rows.new_empty(visits, dtype=torch.int32), scores.new_empty(visits)
    blocks = triton.next_power_of_2(count), triton.next_power_of_2(chosen)
    _route[len(rows),](scores, owners, factors, mixture.first, mixture.normalised, count, chosen, *blocks, num_warps=1)

    groups = Groups.of(owners, held)
    inner = matmuls.grouped(rows, mixture.mlp_in, groups, rows.new_empty(visits, inner_width), activation)
    results = (rows.new_empty if held == count else rows.new_zeros)(visits, width)
    return matmuls.grouped(inner, mixture.mlp_out, groups, results, factors=factors).view(len(rows), -1)


@triton.jit
def _route(
    scores: tl.tensor,
    owners: tl.tensor,
    factors: tl.tensor,
    FIRST: tl.constexpr,
    NORMALISED: tl.constexpr,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    COUNT_BLOCK: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr,
) -> None:
    row, experts, places = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT_BLOCK), tl.arange(0, CHOSEN_BLOCK)
    own = tl.load(scores + row * COUNT + experts, mask=experts < COUNT, other=float("-inf"))
    weights = tl.exp(own - tl.max(own))
    # Even a row of NaN, as padding may be, must choose experts that exist.
    left = tl.where(experts < COUNT, tl.where(own > -3e38, own, -3e38), float("-inf"))
    taken, taken_weights = tl.zeros([CHOSEN_BLOCK], tl.int32), tl.zeros([CHOSEN_BLOCK], tl.float32)
    for place in range(CHOSEN):
        best = tl.min(tl.where(left == tl.max(left), experts, COUNT))
        taken = tl.where(places == place, best, taken)
        taken_weights = tl.where(places == place, tl.sum(tl.where(experts == best, weights, 0.0)), taken_weights)
        left = tl.where(experts == best, float("-inf"), left)
    total = tl.sum(taken_weights if NORMALISED else weights)
    tl.store(owners + row * CHOSEN + places, taken - FIRST, mask=places < CHOSEN)
    tl.store(factors + row * CHOSEN + places, taken_weights / total, mask=places < CHOSEN)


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
