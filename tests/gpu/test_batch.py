"""The quick way of packing a step of decodes gives the general way's buffer, or declines."""

import random
from array import array

import numpy as np
import pytest
import tiny

from framework_native.kernels.cuda import batch
from framework_native.kernels.cuda.batch import Buckets, Paging
from framework_native.scheduling.plan import Chunk, Embedded, StepPlan

BUCKETS, PAGING = Buckets.up_to(40, 300, 16), Paging(16, (1, 3))


def decodes(seed):
    chance = random.Random(seed)
    positions = chance.choices(range(chance.choice([16, 33, 300])), k=chance.randint(1, 40))

    def numbers(count):
        return array("i", chance.choices(range(-1, 1000), k=count))

    chunks = [Chunk(at, numbers(1), [numbers(at // 16 + 1) for _ in PAGING.pages]) for at in positions]
    return StepPlan(chunks, list(range(len(chunks))))


def test_decodes_are_packed_as_any_step_is():
    for plan in map(decodes, range(60)):
        layout, buffer = batch._pack_decodes(plan, BUCKETS, PAGING)
        expected_layout, expected = batch._pack_any(plan, BUCKETS, PAGING, None)
        assert layout == expected_layout and np.array_equal(buffer, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [1, 2]},
        {"tables": [[4], [5, 6]]},
        {"adapter": "digest"},
        {"embedded": [Embedded(3, tiny.random_vectors(1))]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_steps_are_left_to_the_general_way(change):
    plan = decodes(0)
    plan.chunks[-1] = Chunk(3, [1], [[4], [5]])._replace(**change)
    assert batch._pack_decodes(plan, BUCKETS, PAGING) is None
