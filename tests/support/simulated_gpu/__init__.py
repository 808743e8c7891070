"""A GPU made of CPU tensors, on which the product's GPU code runs unchanged.

Triton kernels, xformers' paged one included, run under Triton's interpreter. Stand-ins take the place of what cannot
run here: the CUDA runtime, CUDA graphs, cuBLAS (torch's CPU matmul), NCCL (gloo) and FlashAttention's binary.
"""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
import triton.testing

from simulated_gpu import interpreter, runtime, xformers_shims


class _Overlay:
    """A module with a few names replaced, for the product's eyes alone."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


@contextlib.contextmanager
def installed(interpret=True, tune=False):
    """Without `tune`, a load keeps the default kernels: checking each candidate's bits takes seconds here."""
    from framework_native import placement
    from framework_native.kernels.cuda import gpu, loading
    from framework_native.models.weights import Entry
    from framework_native.parallel import collectives, ranks

    cuda = runtime.Cuda()
    recorded = {name: cuda.recorded(getattr(torch.distributed, name)) for name in ("all_gather", "all_reduce")}
    with pytest.MonkeyPatch.context() as patch:
        for module in (gpu, placement):
            patch.setattr(module, "torch", _Overlay(torch, cuda=cuda))
        patch.setattr(gpu, "torch_device", lambda index: torch.device("cpu"))
        patch.setattr(loading, "DRAWS_AT_ONCE", 2)  # the trial step's 256 would take the interpreter ten seconds
        patch.setattr(triton.testing, "do_bench", cuda.do_bench)
        if not tune:
            patch.setattr(loading, "tune", lambda *_: None)
        patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        patch.setattr(Entry, "read", cuda.recorded(Entry.read))  # files are not the GPU's memory
        patch.setattr(collectives, "distributed", _Overlay(torch.distributed, **recorded))
        patch.setattr(ranks, "WORKER", [sys.executable, "-P", str(Path(__file__).with_name("rank.py"))])
        xformers_shims.install(patch, cuda)
        if interpret:
            interpreter.install(patch, cuda)
        yield cuda
