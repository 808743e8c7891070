"""Runs steps on a GPU. `start` only queues work, and a step's one copy back to the host is its tokens."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework import EngineError
from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels.cuda import sampler
from framework_native.kernels.cuda.adapters import Adapters
from framework_native.kernels.cuda.batch import Batch, Buckets, Layout, pack, pack_embedded, padding_only
from framework_native.kernels.cuda.cache import Cache, paging_of
from framework_native.kernels.cuda.experts import Routed
from framework_native.kernels.cuda.gpu import Gpu, Result, is_out_of_memory
from framework_native.kernels.cuda.hooks import CudaHooks
from framework_native.kernels.cuda.operations import CudaOperations, Stream, Toolkit
from framework_native.kernels.cuda.progress import progress
from framework_native.kernels.hooks import AfterLayer, LayerHook
from framework_native.kernels.runner import Model, ReadTokens, StepError, with_routes, with_states
from framework_native.models.adapter import Adapter
from framework_native.models.weights import Weights
from framework_native.parallel import collectives
from framework_native.scheduling.cache_layout import CacheLayout
from framework_native.scheduling.plan import StepPlan

_OUT_OF_MEMORY = (
    "the GPU ran out of memory, perhaps because something else took it after the engine loaded; "
    "free some and try again, or lower gpu_memory_utilization or max_num_batched_tokens"
)
_NO_ROOM_FOR_ADAPTER = "the GPU has no memory left for this adapter; lower gpu_memory_utilization or num_blocks"
_CANNOT_WAKE = "the GPU has too little free memory for the KV pool, so the engine still sleeps; free some and wake it"


class _Graph(NamedTuple):
    inputs: Tensor
    batch: Batch
    replay: Callable[[], None]
    hidden: Stream
    routes: Sequence[Routed]


class CudaRunner:
    """A `Runner`'s methods make the GPU active themselves; the rest need it active."""

    runs_ahead = True

    def __init__(
        self, gpu: Gpu, model: Model, toolkit: Toolkit, cache: CacheLayout, buckets: Buckets, ranks: int
    ) -> None:
        self._gpu = gpu
        self._model = model
        self._toolkit = toolkit
        self._layout = cache
        self._paging = paging_of(cache, toolkit.dtype)
        self._buckets = buckets
        self._ranks = ranks
        # A rank that gives up part way leaves the others waiting for it, so the engine must end.
        self._shortage = StepError if ranks == 1 else EngineError
        self._cache = Cache(cache, toolkit.dtype, gpu.device)
        self._adapters = Adapters()
        self._asleep = False
        self._routes: Sequence[Routed] = ()  # of the last forward pass
        self._uses_graphs = False
        self._graphs: dict[Layout, _Graph] = {}
        self._drawn: Tensor | None = None  # the results of the step before
        self._hooks: Mapping[int, LayerHook] = {}  # of the next step
        self._activations: dict[int, Callable[[], Any]] = {}

    def capture_graphs(self) -> int:
        """Never in a step: while a graph is captured, other threads can neither wait for the GPU nor draw on it."""
        self._uses_graphs = True
        layouts = [
            Layout.of_decodes(self._paging.paged, rows, width)._replace(adapted=adapted)
            for width in self._buckets.widths
            for rows in self._buckets.rows_at(width)
            for adapted in ((False, True) if self._adapters.capacity else (False,))
        ]
        # The largest first, so that the rest fit in its memory.
        for layout in progress(sorted(set(layouts) - set(self._graphs), reverse=True), "Capturing CUDA graphs"):
            inputs = self._gpu.upload(padding_only(layout))
            batch = Batch.within(inputs, layout)
            replay, hidden = self._gpu.capture(functools.partial(self._forward, batch))
            self._graphs[layout] = _Graph(inputs, batch, replay, hidden, self._routes)
        return len(self._graphs)

    def start(self, plan: StepPlan, draws: Sequence[Draw]) -> ReadTokens:
        return self._within_memory(lambda: self._start(plan, draws), StepError, _OUT_OF_MEMORY)

    def head_rows(self, plan: StepPlan) -> Any:
        return self._within_memory(lambda: self._head_rows(plan), self._shortage, _OUT_OF_MEMORY)

    def set_hooks(self, hooks: Mapping[int, LayerHook]) -> None:
        self._hooks = hooks

    def read_activations(self) -> dict[int, Any]:
        downloads, self._activations = self._activations, {}
        return {layer: read() for layer, read in downloads.items()}

    def update_weights(self, weights: Weights) -> int:
        with self._gpu.active():
            grown = self._model.update(weights)
            self._gpu.wait()  # then the caller may change its tensors
        return grown

    def load_adapter(self, adapter: Adapter) -> None:
        if adapter.digest not in self._adapters.slots:
            try:
                self._within_memory(lambda: self._load_adapter(adapter), self._shortage, _NO_ROOM_FOR_ADAPTER)
            except StepError:
                self.unload_adapter(adapter.digest)
                raise

    def unload_adapter(self, digest: str) -> None:
        """Its slot waits for the next adapter."""
        self._adapters.slots.pop(digest, None)

    def sleep(self) -> None:
        with self._gpu.active():
            self._gpu.wait()
            self._asleep, self._drawn, self._routes = True, None, ()
            self._graphs.clear()  # they hold the cache's address
            self._gpu.forget_graphs()
            vars(self).pop("_cache", None)
            self._gpu.release_cached_memory()

    def release_weights(self) -> None:
        with self._gpu.active():
            self._model.release()
            self._gpu.release_cached_memory()

    def wake(self) -> None:
        if self._asleep:
            try:
                self._within_memory(self._wake, self._shortage, _CANNOT_WAKE)
            except StepError:
                self.sleep()
                raise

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

    def _within_memory(self, work: Callable[[], Result], failure: type[EngineError], complaint: str) -> Result:
        try:
            with self._gpu.active():
                return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        raise failure(complaint)  # outside the handler, whose traceback holds the work's tensors

    def _load_adapter(self, adapter: Adapter) -> None:
        self._gpu.wait()
        if self._adapters.add(adapter.digest, self._model.lora_deltas(adapter)):
            self._graphs = {layout: graph for layout, graph in self._graphs.items() if not layout.adapted}
        if self._uses_graphs and not self._asleep:
            self.capture_graphs()

    def _wake(self) -> None:
        self._gpu.release_cached_memory()  # what a trainer in this process has cached, too
        fits = self._layout.total_bytes <= self._gpu.memory()[0]
        if self._ranks > 1:  # all wake, or none
            fits = bool(collectives.all_reduce_min(int(fits), self._gpu.device))
        if not fits:
            raise StepError(_CANNOT_WAKE)
        self._cache = Cache(self._layout, self._toolkit.dtype, self._gpu.device)
        if self._uses_graphs:
            self.capture_graphs()
        self._asleep = False

    def _run_body(self, plan: StepPlan) -> tuple[Batch, Stream]:
        hooks, self._hooks = CudaHooks(self._gpu, plan, self._hooks) if self._hooks else None, {}
        for copy in plan.copies:
            self._cache.copy_block(copy)
        layout, packed = pack(plan, self._buckets, self._paging, self._adapters.slots)
        embedded = pack_embedded(plan)
        if embedded or hooks or (graph := self._graphs.get(layout)) is None:
            batch = Batch.within(self._gpu.upload(packed), layout)
            if embedded:
                rows, bits = map(self._gpu.upload, embedded)
                batch = batch._replace(embedded=(rows, bits.view(torch.float32)))
            sampler.fill_placeholders(batch.tokens, self._drawn)
            hidden = self._forward(batch, hooks.run if hooks else None)
            self._activations = hooks.downloads if hooks else {}
        else:
            batch, hidden, self._routes = graph.batch, graph.hidden, graph.routes
            self._gpu.upload(packed, into=graph.inputs)
            sampler.fill_placeholders(batch.tokens, self._drawn)
            graph.replay()
        return batch, hidden

    def _head_rows(self, plan: StepPlan) -> Any:
        (batch, hidden), count = self._run_body(plan), len(plan.logit_rows)
        if not count:
            return np.empty((0, 0), np.float32)
        operations = CudaOperations(self._toolkit, self._cache, batch, for_logits=True)
        rows = self._model.logits(operations, hidden.map(lambda tensor: tensor[:count]))
        return self._gpu.download(rows.contiguous())().copy()  # out of pinned memory, which is scarce

    def _start(self, plan: StepPlan, draws: Sequence[Draw]) -> ReadTokens:
        batch, hidden = self._run_body(plan)
        if not draws:
            return list

        def logits(rows: slice) -> Tensor:
            operations = CudaOperations(self._toolkit, self._cache, batch, for_logits=True)
            result: Tensor = self._model.logits(operations, hidden.map(lambda tensor: tensor[rows]))
            return result

        masks: list[Tensor] = []
        self._drawn = sampler.sample(self._gpu, logits, draws, self._drawn, masks)
        if self._ranks > 1:  # GPUs of different kinds might round differently
            collectives.broadcast(self._drawn)
        read = self._gpu.download(self._drawn)
        read_masks = self._gpu.download(torch.cat(masks)) if masks else None
        taken = [each.of_logit_rows(batch.selected) for each in self._routes] if plan.logs_routes else []
        read_routes = self._gpu.download(torch.stack(taken)) if taken else None

        def read_tokens() -> list[Token | None]:
            tokens = sampler.read_tokens(read())
            tokens = tokens if read_routes is None else with_routes(tokens, draws, read_routes().tolist())
            return tokens if read_masks is None else sampler.with_masks(tokens, draws, read_masks())

        if not (wanted := [draw.row for draw in draws if draw.rules.hidden_states]):
            return read_tokens
        picked = self._gpu.upload(np.array(wanted, np.int32))
        operations = CudaOperations(self._toolkit, self._cache, batch)
        states = self._model.states(operations, hidden.map(lambda tensor: tensor.index_select(0, picked)))
        read_states = self._gpu.download(states)
        return lambda: with_states(read_tokens(), draws, read_states().tolist())

    def _forward(self, batch: Batch, after_layer: AfterLayer | None = None) -> Stream:
        operations = CudaOperations(self._toolkit, self._cache, batch, self._adapters)
        hidden: Stream = self._model.forward(operations, after_layer)
        self._routes = operations.routes
        return hidden
