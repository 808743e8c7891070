"""Runs steps on a GPU. `start` only queues work, and a step's one copy back to the host is its tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from framework.sampling import Draw
from framework_native.kernels.cuda import sampler
from framework_native.kernels.cuda.batch import Batch, Buckets, Layout, pack, padding_only
from framework_native.kernels.cuda.cache import copy_block, new_cache
from framework_native.kernels.cuda.gpu import Gpu, is_out_of_memory
from framework_native.kernels.cuda.operations import CudaOperations, Stream, Toolkit
from framework_native.kernels.interface import CacheShape, Model, ReadTokens, StepError
from framework_native.parallel import collectives
from framework_native.scheduling.plan import Plan

_OUT_OF_MEMORY = (
    "the GPU ran out of memory, perhaps because something else took it after the engine loaded; "
    "free some and try again, or lower gpu_memory_utilization or max_num_batched_tokens"
)


class _Graph(NamedTuple):
    inputs: Tensor
    batch: Batch
    replay: Callable[[], None]
    hidden: Stream


class CudaRunner:
    """`start` and `close` make the GPU active themselves; the rest needs it active."""

    runs_ahead = True

    def __init__(
        self, gpu: Gpu, model: Model, toolkit: Toolkit, shape: CacheShape, blocks: int, buckets: Buckets, ranks: int
    ) -> None:
        self._gpu = gpu
        self._model = model
        self._toolkit = toolkit
        self._block_size = shape.block_size
        self._buckets = buckets
        self._ranks = ranks
        self._cache = new_cache(shape, blocks, toolkit.dtype, gpu.device)
        self._graphs: dict[Layout, _Graph] = {}
        self._drawn: Tensor | None = None  # the results of the step before

    def capture_graphs(self) -> int:
        """All at load: while a graph is captured, other threads can neither wait for the GPU nor draw on it."""
        for rows in reversed(self._buckets.rows):  # the largest first, so that the rest fit in its memory
            for width in reversed(self._buckets.widths):
                layout = Layout.of_singles(rows, width)
                inputs = self._gpu.upload(padding_only(layout))
                batch = Batch.within(inputs, layout)
                self._graphs[layout] = _Graph(
                    inputs, batch, *self._gpu.capture(functools.partial(self._forward, batch))
                )
        return len(self._graphs)

    def start(self, plan: Plan, draws: Sequence[Draw]) -> ReadTokens:
        try:
            with self._gpu.active():
                return self._start(plan, draws)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        raise StepError(_OUT_OF_MEMORY)  # outside the handler, whose traceback holds the step's tensors

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        gpu = self._gpu
        try:
            with gpu.active():
                gpu.wait()
                vars(self).clear()
                gpu.release_cached_memory()
        except RuntimeError:  # after a fault CUDA refuses every call, and the engine has reported that fault
            vars(self).clear()

    def _start(self, plan: Plan, draws: Sequence[Draw]) -> ReadTokens:
        for source, target in plan.copies:
            copy_block(self._cache, source, target)
        layout, packed = pack(plan, self._buckets, self._block_size)
        if (graph := self._graphs.get(layout)) is None:
            batch = Batch.within(self._gpu.upload(packed), layout)
            sampler.fill_placeholders(batch.tokens, self._drawn)
            hidden = self._forward(batch)
        else:
            batch, hidden = graph.batch, graph.hidden
            self._gpu.upload(packed, into=graph.inputs)
            sampler.fill_placeholders(batch.tokens, self._drawn)
            graph.replay()
        if not draws:
            return list

        def logits(rows: slice) -> Tensor:
            operations = CudaOperations(self._toolkit, self._cache, batch, for_logits=True)
            result: Tensor = self._model.logits(operations, hidden.map(lambda tensor: tensor[rows]))
            return result

        self._drawn = sampler.sample(self._gpu, logits, draws, self._drawn)
        if self._ranks > 1:  # GPUs of different kinds might round differently
            collectives.follow_first_rank(self._drawn)
        read = self._gpu.download(self._drawn)
        return lambda: sampler.read_tokens(read())

    def _forward(self, batch: Batch) -> Stream:
        hidden: Stream = self._model.forward(CudaOperations(self._toolkit, self._cache, batch))
        return hidden
