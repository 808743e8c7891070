"""A step's hooks on the residual stream, on a GPU. Only reading the activations back waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework_native.kernels.cuda.batch import row_places
from framework_native.kernels.cuda.gpu import Gpu
from framework_native.kernels.cuda.operations import Stream
from framework_native.kernels.hooks import LayerHook
from framework_native.scheduling.plan import StepPlan


class CudaHooks:
    def __init__(self, gpu: Gpu, plan: StepPlan, planned: Mapping[int, LayerHook]) -> None:
        self._gpu = gpu
        self._planned = planned
        self._places = row_places(plan)
        self.downloads: dict[int, Callable[[], Any]] = {}  # by layer

    def run(self, layer: int, stream: Stream) -> Stream:
        """The next norm would do the same addition, so rows without hooks keep their bits."""
        if (hook := self._planned.get(layer)) is None:
            return stream
        whole = stream.sum()
        for edit, rows in hook.edits:
            places = self._rows(rows)
            whole[places] = edit._make(map(self._floats, edit)).apply(whole[places])
        if hook.reads:
            self.downloads[layer] = self._gpu.download(whole[self._rows(hook.reads)])
        return Stream(whole)

    def _rows(self, rows: Sequence[int]) -> Tensor:
        return self._gpu.upload(self._places[rows])

    def _floats(self, values: Any) -> Tensor | None:
        return None if values is None else self._gpu.upload(values.view(np.int32)).view(torch.float32)
