"""Choosing the kernels and arithmetic that suit this machine's CPU."""

import functools
import logging
from collections.abc import Set

import torch

from framework import UnsupportedError
from framework.backend import one_line
from framework_native.kernels.reference import ReferenceKernels
from framework_native.kernels.runner import HostKernels
from framework_native.options import NativeOptions

logger = logging.getLogger("framework.native")


@functools.cache
def instruction_sets() -> dict[str, bool]:
    """The compiled kernels that can run here, fastest first, and whether each has bf16 dot products."""
    try:
        import framework_native.kernels._cpu as extension
    except ImportError as error:
        reason = f"were not built ({one_line(error)}); install a C++ compiler and reinstall"
    else:
        if found := dict(extension.instruction_sets()):
            return found
        reason = "need AVX2 or NEON"
    logger.warning("the compiled kernels %s. The reference kernels are slower, and vary with the batch", reason)
    return {}


def choose_kernels(options: NativeOptions, weight_dtypes: Set[torch.dtype]) -> HostKernels:
    """`weight_dtypes` are those of the unquantised matrices. No dtype rounds the others."""
    if options.dtype == "float16":
        raise UnsupportedError(
            "on a CPU it computes in float32 or bfloat16; the transformers backend can use dtype=float16"
        )
    compiled = {} if options.kernels == "reference" else instruction_sets()
    name = next(iter(compiled), "reference") if options.kernels == "auto" else options.kernels
    fast_and_exact = compiled.get(name, False) and weight_dtypes <= {torch.bfloat16}
    bfloat16 = options.dtype == "bfloat16" or (options.dtype == "auto" and fast_and_exact)
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    int8 = options.quantization == "int8"

    if name == "reference":
        if options.batch_invariant:
            raise UnsupportedError("the reference kernels vary with the batch, and batch_invariant=True forbids that")
        if options.threads not in (None, torch.get_num_threads()):
            raise UnsupportedError("the reference kernels use torch's threads; set those with torch.set_num_threads")
        return ReferenceKernels(dtype, int8)
    if name not in compiled:
        raise UnsupportedError(f"kernels={name} cannot run here; choose from {', '.join([*compiled, 'reference'])}")
    from framework_native.kernels.cpu import CpuKernels

    return CpuKernels(name, dtype, options.threads_per_rank(), int8)
