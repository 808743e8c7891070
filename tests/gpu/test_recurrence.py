"""Recurrent layers on the GPU: the scan beside the reference's, the bits of its states, and whole models."""

import dataclasses

import hybrids
import pytest
import tiny
import torch
from runners import assert_like, driver

from framework_native.kernels import reference_states
from framework_native.kernels.cuda.batch import Batch, Buckets, Paging, pack
from framework_native.kernels.cuda.recurrence import recur
from framework_native.kernels.operations import Convolution, GroupNorm, Recurrence
from framework_native.scheduling.cache_layout import NO_BLOCK, CachePlace
from framework_native.scheduling.plan import Chunk, StepPlan

LENGTH, HEADS, KEY_DIM, VALUE_DIM, TAPS = 5, 2, 6, 10, 3
CHANNELS = 2 * KEY_DIM + HEADS * VALUE_DIM
STATE = (TAPS - 1) * CHANNELS + HEADS * KEY_DIM * VALUE_DIM


def recurrence_on(device, is_delta):
    generator = torch.Generator().manual_seed(0)

    def random(size):
        return torch.randn(size, generator=generator).to(device)

    recurrence = Recurrence(
        convolution=Convolution(cache=CachePlace(0, 0), weights=random(TAPS * CHANNELS), bias=random(CHANNELS)),
        heads=HEADS,
        key_heads=1,
        key_dim=KEY_DIM,
        value_dim=VALUE_DIM,
        log_decay_rates=random(HEADS) - 1,
        step_bias=torch.tensor([0.5, -5.0], device=device),
    )
    own = {"norm": GroupNorm(random(VALUE_DIM), VALUE_DIM, 1e-6)} if is_delta else {"skip": random(HEADS)}
    return dataclasses.replace(recurrence, **own)


@pytest.mark.parametrize("is_delta", [True, False], ids=["Gated DeltaNet", "Mamba-2"])
def test_a_token_has_the_same_bits_wherever_its_chunk_begins(gpu, is_delta):
    width = CHANNELS + HEADS * (VALUE_DIM + 1 + is_delta)
    table = torch.randn(LENGTH, width, generator=torch.Generator().manual_seed(1))
    recurrence, states = recurrence_on(gpu.device, is_delta), torch.full((3, STATE), torch.nan, device=gpu.device)

    def run(*chunks):
        """Each is its start and end, the block that it reads, and the blocks that it writes, by position."""
        plan = StepPlan()
        for start, end, read, writes in chunks:
            written = [writes.get(position + 1, NO_BLOCK) for position in range(start, end)]
            plan.chunks.append(Chunk(start, list(range(start, end)), [[read, *written]]))
        plan.logit_rows.extend(range(sum(len(chunk.tokens) for chunk in plan.chunks)))
        layout, packed = pack(plan, Buckets([2], [LENGTH]), Paging(1, (None,)))
        batch = Batch.within(gpu.upload(packed), layout)
        output = recur(table.to(gpu.device)[batch.tokens], recurrence, batch.states[0], states.flatten(), STATE)
        return output[batch.selected[: len(plan.logit_rows)]].cpu()

    whole = run((0, LENGTH, NO_BLOCK, {1: 0, LENGTH: 2}))
    chunk = Chunk(0, [0] * LENGTH, [[NO_BLOCK] * (LENGTH + 1)])
    expected = reference_states.recur(table, recurrence_on("cpu", is_delta), [chunk], torch.zeros(1, STATE))
    torch.testing.assert_close(whole, expected)

    assert torch.equal(run((1, 3, 0, {}), (1, 2, 0, {2: 1})), whole[[1, 2, 1]])  # two read one state
    assert torch.equal(run((2, 4, 1, {3: 1, 4: 0})), whole[2:4])  # its first row replaces the state that it read
    assert torch.equal(run((4, LENGTH, 0, {LENGTH: 0})), whole[4:])
    assert torch.equal(states[0], states[2])


SMALL = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
CASES = {
    "qwen3_5_moe_text": SMALL | {"linear_num_value_heads": 2, "linear_value_head_dim": 8},
    "nemotron_h": {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "mamba_num_heads": 2, "mamba_head_dim": 8},
}


@pytest.mark.parametrize("family", CASES)
def test_a_family_equals_transformers(family):
    model, texts = hybrids.random_model(family, **CASES[family]), [tiny.random_ids(6), tiny.random_ids(2, 1)]
    with driver(model, batch_invariant=True) as native:
        for tokens, text in zip(native.run(*texts), texts, strict=True):
            assert_like(model, tokens, text)
