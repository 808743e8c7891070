"""Whether the model runs on the CPU or on GPUs."""

import functools
import logging
import re

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import one_line
from framework_native.options import NativeOptions

logger = logging.getLogger("framework.native")

_GPU_KERNELS = ("xformers", "triton")
_OLDEST_GPU = (8, 0)


def choose_gpu(options: NativeOptions) -> int | None:
    """The first rank's GPU, or None for the CPU. With `device="auto"`, an option that only one has decides."""
    named = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,3}))?", options.device)
    if named is None:
        raise UnsupportedError(f"it runs on cpu and cuda; the transformers backend can use device={options.device}")
    for_cpu, for_gpu = None, None
    if options.kernels in _GPU_KERNELS:
        for_gpu = f"kernels={options.kernels}"
    elif options.kernels != "auto":
        for_cpu = f"kernels={options.kernels}"
    if options.quantization is not None:
        for_cpu = f"quantization={options.quantization}"
    if options.threads is not None:
        for_cpu = f"threads={options.threads}"
    if options.device == "cpu":
        for_cpu = "device=cpu"
    elif options.device != "auto":
        for_gpu = f"device={options.device}"
    if for_cpu and for_gpu:
        raise InvalidRequestError(f"{for_cpu} is for the CPU, and {for_gpu} is for a GPU")
    if for_cpu or not (for_gpu or torch.cuda.is_available()):
        return None

    first = int(named[1] or 0)
    if named[1] is None and options.tensor_parallel_size == 1 and torch.cuda.is_initialized():
        first = torch.cuda.current_device()
    if (obstacle := _obstacle(range(first, first + options.tensor_parallel_size))) is None:
        _say_untried()
        return first
    if for_gpu:
        raise UnsupportedError(f"it cannot use {for_gpu}: {obstacle}")
    logger.warning("the native engine runs on the CPU: %s. device=cpu silences this", obstacle)
    return None


@functools.cache
def _say_untried() -> None:
    logger.warning(
        "the native engine's GPU kernels have been checked in simulation, and have not yet run on a real GPU. "
        "scripts/gpu-check tests them on yours"
    )


def _obstacle(gpus: range) -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no GPU" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
    if torch.version.hip:
        return "its GPU kernels are for NVIDIA's GPUs"
    if gpus.stop > torch.cuda.device_count():
        needed = f"cuda:{gpus.start}" + (f" to cuda:{gpus.stop - 1}" if len(gpus) > 1 else "")
        raise InvalidRequestError(f"these options need {needed}, and torch sees {torch.cuda.device_count()} GPU(s)")
    try:
        capabilities = {index: torch.cuda.get_device_capability(index) for index in gpus}
    except RuntimeError as error:  # as in a process that was forked after CUDA started
        return f"CUDA cannot start ({one_line(error)})"
    for index, found in capabilities.items():
        if found < _OLDEST_GPU:
            return f"its GPU kernels need compute capability 8.0, and cuda:{index} has {found[0]}.{found[1]}"
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # on first use this builds a small C module
    except Exception as error:
        return f"its GPU kernels need Triton, which needs Linux, a C compiler and Python's headers ({one_line(error)})"
    return None
