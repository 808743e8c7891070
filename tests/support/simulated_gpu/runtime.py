"""Stands in for torch.cuda: it counts memory and waits, poisons new tensors, and records and replays graphs."""

import contextlib
import functools
import weakref
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_WAITS_FOR_DEVICE = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero"}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _run(operator, arguments, keywords):
    """Returns the result, and those of its tensors that have memory of their own."""
    result = operator(*arguments, **keywords)
    given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((arguments, keywords))}
    new = [tensor for tensor in _tensors(result) if tensor.untyped_storage().data_ptr() not in given]
    if "empty" in operator.__name__:
        for tensor in new:
            tensor.fill_(torch.nan if tensor.is_floating_point() else min(2**30, torch.iinfo(tensor.dtype).max))
    return result, new


class _Operators(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        cuda, keywords = self.cuda, keywords or {}
        if operator.overloadpacket.__name__ in _WAITS_FOR_DEVICE:
            cuda.synchronize()
        result, new = _run(operator, arguments, keywords)
        for tensor in new:
            cuda.allocate(tensor.untyped_storage())
        if cuda.capturing is not None:
            assert "lift_fresh" not in operator.__name__, "a graph cannot copy from the host's pageable memory"

            def again():
                for tensor, value in zip(new, _run(operator, arguments, keywords)[1], strict=True):
                    tensor.copy_(value)

            cuda.capturing.append(again)
        return result


class _Graph:
    """Like a real one, it runs no Python of the model's: only the same calls on the same memory."""

    def __init__(self, cuda):
        self.cuda, self.calls = cuda, []

    def replay(self):
        self.cuda.counts["replays"] += 1
        with _disable_current_modes():
            for call in self.calls:
                call()


class _Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        self.cuda.counts["downloads"] += 1
        self.number = self.cuda.counts["downloads"]

    def synchronize(self):
        self.cuda.counts["reads with a later step queued"] += self.number < self.cuda.counts["downloads"]


class Cuda:
    def __init__(self):
        self.total = 80 << 30
        self.taken_by_others = 0
        self.allocated = 0
        self.reserved = 0  # like torch's allocator, it keeps its peak until the cache is emptied
        self.capability = (9, 0)
        self.shared_bytes = 227 << 10
        self.counts = Counter()
        self.capturing = None
        self.Event = functools.partial(_Event, self)
        self.CUDAGraph = functools.partial(_Graph, self)

    def allocate(self, storage):
        size = storage.nbytes()
        if self.allocated + size + self.taken_by_others > self.total:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.allocated += size
        self.reserved = max(self.reserved, self.allocated)
        weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.allocated -= size

    def recorded(self, function):
        """Makes a function that is not one of torch's operators wait for a replay, if a graph is being captured."""

        def call(*arguments, **keywords):
            if self.capturing is not None:
                return self.capturing.append(lambda: function(*arguments, **keywords))
            with _disable_current_modes():
                return function(*arguments, **keywords)

        return call

    def synchronize(self):
        assert self.capturing is None, "a graph cannot wait for the device"
        self.counts["waits"] += 1

    @contextlib.contextmanager
    def graph(self, cuda_graph, pool, stream, capture_error_mode):
        self.capturing = cuda_graph.calls
        try:
            yield
        finally:
            self.capturing = None

    def stream(self, stream):
        return _Operators(self)

    def mem_get_info(self, device):
        return self.total - self.reserved - self.taken_by_others, self.total

    def empty_cache(self):
        self.reserved = self.allocated

    def get_device_capability(self, device=None):
        return self.capability

    def Stream(self, device, priority=0):
        """torch hands out the streams of a pool in turn."""
        self.counts[f"streams of priority {priority}"] += 1
        number = self.counts[f"streams of priority {priority}"] % 32
        return SimpleNamespace(cuda_stream=(id(self), priority, number), synchronize=self.synchronize)

    def device(self, device):
        return contextlib.nullcontext()

    def graph_pool_handle(self):
        return None

    def get_device_name(self, device):
        return "simulated"

    def get_device_properties(self, device):
        return SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=self.shared_bytes)

    def do_bench(self, work, **settings):
        """The interpreter's times would mean nothing, so every kernel takes as long."""
        self.counts["timings"] += 1
        return 1.0

    def is_available(self):
        return True

    def is_initialized(self):
        return False

    def device_count(self):
        return 3
