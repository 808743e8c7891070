"""Every call to the CUDA runtime. An engine has its own stream, and leaves the caller's device and stream alone."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Ints: TypeAlias = npt.NDArray[np.int32]
Result = TypeVar("Result")

# A process can capture one graph at a time, and must not free cached memory meanwhile.
_CAPTURE = threading.Lock()


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, Triton and the driver allocate behind torch's back, and say so only in words."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))


def torch_device(index: int) -> torch.device:
    return torch.device("cuda", index)


class Gpu:
    def __init__(self, index: int) -> None:
        self.device = torch_device(index)
        self.name: str = torch.cuda.get_device_name(index)
        self._index = index
        self._stream = torch.cuda.Stream(index)
        self._graph_pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """All other methods, and all kernels, are called within this."""
        with (
            torch.cuda.device(self._index),
            torch.cuda.stream(self._stream),
            torch.inference_mode(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    def upload(self, values: Ints, into: Tensor | None = None) -> Tensor:
        """Does not wait: torch keeps the pinned copy until the stream has read it."""
        pinned = torch.from_numpy(values).pin_memory()
        return pinned.to(self.device, non_blocking=True) if into is None else into.copy_(pinned, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Ints]:
        """Starts the copy. What it returns waits for that copy alone, and not for later steps."""
        pinned, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record(self._stream)

        def read() -> Ints:
            copied.synchronize()
            return pinned.numpy()

        return read

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Returns what replays `work` into its result. The graphs share memory, so each spoils the others' results."""
        work()  # compiling kernels and setting up cuBLAS cannot be captured
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE, torch.cuda.graph(graph, self._graph_pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result

    def memory(self) -> tuple[int, int]:
        """Free and total bytes, once the stream's work is done. What torch has cached counts as taken."""
        self.wait()
        return torch.cuda.mem_get_info(self._index)

    def wait(self) -> None:
        self._stream.synchronize()

    def release_cached_memory(self) -> None:
        self.wait()
        with _CAPTURE:
            torch.cuda.empty_cache()
