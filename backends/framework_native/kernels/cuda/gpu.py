"""Every call to the CUDA runtime. An engine works on a side stream, and leaves the caller's device and stream alone."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import triton.testing
from torch import Tensor

from framework import LoadError

Ints: TypeAlias = npt.NDArray[np.int32]
Result = TypeVar("Result")

# A process can capture one graph at a time, and must not free cached memory meanwhile.
_CAPTURE = threading.Lock()
_CAPTURE_WAIT_SECONDS = 2
_POOLED_STREAMS = 32  # of each priority; torch hands them out in turn
_capture_stream_owners: "weakref.WeakValueDictionary[object, Gpu]" = weakref.WeakValueDictionary()


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, Triton and the driver allocate behind torch's back, and say so only in words."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))


def torch_device(index: int) -> torch.device:
    return torch.device("cuda", index)


class Gpu:
    def __init__(self, index: int) -> None:
        self.device = torch_device(index)
        self.name: str = torch.cuda.get_device_name(index)
        properties: Any = torch.cuda.get_device_properties(index)  # torch's stubs lack what only NVIDIA has
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin  # the most that a program may take
        self._index = index
        self._stream = torch.cuda.Stream(index)
        self._capture_stream = self._claim_capture_stream()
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
        stream = self._capture_stream
        with _CAPTURE, torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result

    def milliseconds(self, work: Callable[[], object]) -> float:
        """The GPU's median time for `work`, with nothing in the L2 cache."""
        with _CAPTURE:  # it waits for the whole device, which would spoil another engine's capture
            return float(triton.testing.do_bench(work, warmup=0, rep=3, return_mode="median"))

    def forget_graphs(self) -> None:
        """Once every graph is gone, torch frees their memory, and takes no more captures into it."""
        self._graph_pool = torch.cuda.graph_pool_handle()

    def memory(self) -> tuple[int, int]:
        """Free and total bytes, once the stream's work is done. What torch has cached counts as taken."""
        self.wait()
        return torch.cuda.mem_get_info(self._index)

    def wait(self) -> None:
        self._stream.synchronize()

    def release_cached_memory(self) -> None:
        self.wait()
        # Not for ever: the capturing thread may be waiting for this one, if it collected an engine that was dropped.
        if _CAPTURE.acquire(timeout=_CAPTURE_WAIT_SECONDS):
            try:
                torch.cuda.empty_cache()
            finally:
                _CAPTURE.release()

    def _claim_capture_stream(self) -> torch.cuda.Stream:
        """A stream that runs nothing else: of a priority that no engine works at, and that no live engine has.

        torch keeps a cuBLAS workspace for each stream. First used in a capture, it belongs to these graphs alone, and
        stays theirs when torch.compile frees all workspaces.
        """
        with _CAPTURE:
            for _ in range(_POOLED_STREAMS):
                stream = torch.cuda.Stream(self._index, priority=-1)
                if _capture_stream_owners.setdefault((self._index, stream.cuda_stream), self) is self:
                    return stream
        raise LoadError(f"at most {_POOLED_STREAMS} engines can share a GPU; close one")
