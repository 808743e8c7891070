"""The compiled CPU kernels. After loading, a step calls no torch operator, whose threads would fight ours."""

import functools
from collections.abc import Sequence

import torch

from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels import _cpu
from framework_native.kernels.inline import LOGIT_ROWS, InlineRunner
from framework_native.kernels.interface import CacheShape, Model
from framework_native.kernels.recorder import Recorder, Value
from framework_native.scheduling.plan import Plan


def _floats(tensor: torch.Tensor | None) -> list[float]:
    return [] if tensor is None else tensor.tolist()


class CpuKernels:
    batch_invariant = True

    def __init__(self, name: str, dtype: torch.dtype, threads: int) -> None:
        self.name = name
        self.dtype = dtype
        self.threads = threads
        self._runtime = _cpu.Runtime(name, threads, dtype == torch.bfloat16)

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self.dtype == torch.float32 else self.dtype

    def matrix(
        self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False
    ) -> _cpu.Matrix:
        dtype = self.stored_dtype(functools.reduce(torch.promote_types, (part.dtype for part in parts)))
        bits = torch.int32 if dtype == torch.float32 else torch.int16  # NumPy has no bfloat16
        arrays = [part.to(dtype).view(bits).numpy() for part in parts]
        return self._runtime.matrix(arrays, _cpu.Storage[str(dtype).removeprefix("torch.")], gated, _floats(bias))

    def norm(self, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, centered: bool) -> _cpu.Norm:
        return self._runtime.norm(_floats(weight), _floats(bias), epsilon, centered)

    def runner(self, model: Model, shape: CacheShape, blocks: int, max_tokens: int) -> "CpuRunner":
        return CpuRunner(self._runtime, model, shape, blocks, max_tokens)


class CpuRunner(InlineRunner):
    def __init__(self, runtime: _cpu.Runtime, model: Model, shape: CacheShape, blocks: int, max_tokens: int) -> None:
        self._runtime = runtime
        self._cache = _cpu.KvCache(runtime, blocks, shape.block_size, shape.layers, shape.kv_heads, shape.head_dim)

        body = Recorder(runtime, self._cache, shape.head_dim)
        hidden: Value = model.forward(body)
        self._body, hidden_rows = body.build(hidden, max_tokens, given={})

        head = Recorder(runtime, self._cache, shape.head_dim)
        logits: Value = model.logits(head, head.select(hidden))
        self._head, self._logits = head.build(logits, LOGIT_ROWS, given={hidden: hidden_rows})
        self._logits_tensor = torch.from_numpy(self._logits.array())

    def forward(self, plan: Plan) -> None:
        for source, target in plan.copies:
            self._cache.copy_block(source, target)
        self._body.run(plan.chunks, plan.logit_rows)

    def compute_logits(self, rows: range) -> torch.Tensor:
        self._head.run([], rows)
        return self._logits_tensor[: len(rows)]

    def sample(self, draws: Sequence[Draw]) -> list[Token | None]:
        processed = [
            (index, draw.process(self._logits_tensor[draw.row]).contiguous().numpy())
            for index, draw in enumerate(draws)
            if draw.process is not None
        ]
        return [None if each is None else Token(*each) for each in self._runtime.sample(self._logits, draws, processed)]
