"""For compile_kernels.py: launches what only some families need, at their published sizes, with no model around it."""

import torch

from framework_native.kernels.cuda import elementwise, experts, rowwise
from framework_native.kernels.cuda.attention import TritonAttention
from framework_native.kernels.cuda.batch import Batch, Buckets, Paging, pack
from framework_native.kernels.cuda.latent import write_latent
from framework_native.kernels.cuda.matmul_choice import Matmuls
from framework_native.kernels.cuda.weights import Matrix, Norm
from framework_native.kernels.operations import Attention, Mixture
from framework_native.scheduling.cache_layout import CachePlace
from framework_native.scheduling.plan import Chunk, StepPlan


def narrow(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def launch_variants():
    layout, packed = pack(StepPlan([Chunk(500, [0], [[0] * 8])]), Buckets([1], [8]), Paging(64))
    batch, norm = Batch.within(torch.from_numpy(packed), layout).paged[0], Norm(torch.ones(512), None, 1e-6, False)
    attend = TritonAttention(64, True).for_step(batch)

    def attention(heads, **fields):
        return Attention(cache=CachePlace(0, 0), query_heads=heads, scale=1.0, **fields)

    attend(narrow(1, 64, 64), narrow(64, 8, 64), narrow(64, 8, 64), attention(64, window=128, sinks=torch.ones(64)))
    attend(narrow(1, 8, 256), narrow(64, 4, 256), narrow(64, 4, 256), attention(8, window=1024, bidirectional=True))
    # Gemma 4's widest heads, on another layer's cache.
    wide, shared = narrow(64, 1, 512), attention(8, query_norm=norm)
    attend(
        rowwise.rotate_and_cache(narrow(1, 8 * 512), torch.ones(1, 512), shared, batch, wide, wide), wide, wide, shared
    )
    latents, parts = narrow(64, 1, 288), (narrow(1, 16 * 512), narrow(1, 16 * 64), narrow(1, 576))
    attend(
        write_latent(*parts, torch.ones(1, 64), True, batch, latents, 64), latents, latents, attention(16, latent=512)
    )

    elementwise.norm_columns(narrow(1, 576), norm, 0, 1)
    elementwise.multiply(torch.ones(1, 576), narrow(1, 576), torch.ones(1), torch.float32)
    elementwise.multiply(narrow(1, 256), None, torch.ones(1, 512), torch.bfloat16)
    for activation in ("gelu", "relu2"):
        rowwise.activate(narrow(1, 64), activation, False)
    mixture = Mixture(
        router=None,
        chosen=8,
        normalised=True,
        first=0,
        mlp_in=Matrix(narrow(256, 128, 64), narrow(256, 128), True),
        mlp_out=Matrix(narrow(256, 64, 64), narrow(256, 64), False),
        choice_bias=torch.ones(256),
        groups=8,
        chosen_groups=4,
        expert_scales=torch.ones(256),
    )
    experts.run_experts(Matmuls(may_use_cublas=False), narrow(1, 64), torch.ones(1, 256), mixture, "clamped_swiglu")
