"""The GPU's short convolution beside torch's, and the bits of its states."""

import pytest
import torch

from framework_native.kernels.cuda.batch import Batch, Buckets, Paging, pack
from framework_native.kernels.cuda.short_conv import short_conv
from framework_native.kernels.operations import Convolution
from framework_native.scheduling.cache_layout import NO_BLOCK, CachePlace
from framework_native.scheduling.plan import Chunk, StepPlan

LENGTH = 7


@pytest.mark.parametrize(("dtype", "channels", "taps"), [(torch.float32, 520, 4), (torch.bfloat16, 10, 2)])
def test_a_token_has_the_same_bits_wherever_its_chunk_begins(gpu, dtype, channels, taps):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(LENGTH, 3 * channels, generator=generator).to(gpu.device, dtype)
    weights = torch.randn(taps, channels, generator=generator).to(gpu.device)
    convolution = Convolution(cache=CachePlace(0, 0), weights=weights.flatten())
    states = torch.full((3, (taps - 1) * channels), torch.nan, device=gpu.device)

    def run(*chunks):
        """Each is its start and end, the block that it reads, and the blocks that it writes, by position."""
        plan = StepPlan()
        for start, end, read, writes in chunks:
            written = [writes.get(position + 1, NO_BLOCK) for position in range(start, end)]
            plan.chunks.append(Chunk(start, list(range(start, end)), [[read, *written]]))
        plan.logit_rows.extend(range(sum(len(chunk.tokens) for chunk in plan.chunks)))
        layout, packed = pack(plan, Buckets([4], [LENGTH]), Paging(1, (None,)))
        batch = Batch.within(gpu.upload(packed), layout)
        output = short_conv(table[batch.tokens], convolution, batch.states[0], states.flatten(), states.shape[1])
        return output[batch.selected[: len(plan.logit_rows)]]

    whole = run((0, LENGTH, NO_BLOCK, {1: 0, LENGTH: 2}))
    before, after, values = table.float().chunk(3, dim=1)
    padded = torch.nn.functional.pad((before * values).T, (taps - 1, 0))
    expected = after * (padded.unfold(1, taps, 1) * weights.T[:, None]).sum(-1).T
    torch.testing.assert_close(whole, expected.to(dtype))

    assert torch.equal(run((1, 4, 0, {}), (1, 2, 0, {2: 1})), whole[[1, 2, 3, 1]])  # two read one state
    assert torch.equal(run((2, 6, 1, {3: 1, 6: 0})), whole[2:6])  # its first row replaces the state that others read
    assert torch.equal(run((3, 4, 1, {}), (6, LENGTH, 0, {LENGTH: 0})), whole[[3, 6]])
    assert torch.equal(states[0], states[2])
