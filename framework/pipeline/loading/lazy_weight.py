"""One tensor of a model in memory, before it is read."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from framework.contract.errors import UnsupportedError

if TYPE_CHECKING:
    import torch


class LazyWeight(NamedTuple):
    """Enough to check an update by, before any of it is read."""

    name: str
    shape: tuple[int, ...]
    dtype: "torch.dtype"
    device: "torch.device"
    read: "Callable[[], torch.Tensor]"  # the whole tensor, which must not be written to
    identity: Hashable  # equal for tied tensors


def lazy_weight(name: str, tensor: "torch.Tensor") -> LazyWeight:
    import torch

    facts = name, tuple(tensor.shape), tensor.dtype, tensor.device
    if tensor.is_meta:
        raise UnsupportedError(f"it copies weights, and {name} has none: it is on the meta device")
    # Not imported here: that is slow, and whoever has a DTensor has done it.
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        # Not by address: every rank must find the same ties, or they would not gather the same tensors.
        return LazyWeight(*facts, functools.partial(_gathered, tensor), id(tensor))
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise UnsupportedError(f"it copies plain tensors and DTensors, and {name} is quantised, sparse or otherwise")
    return LazyWeight(*facts, tensor.detach, (*facts[1:], tensor.data_ptr(), tensor.stride()))


def _gathered(tensor: Any) -> "torch.Tensor":
    import torch

    # The current GPU is the thread's own, and an engine reads on another thread than the trainer's.
    on_device = torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), on_device:
        shard = tensor.detach()
        if shard.device.type != (kind := shard.device_mesh.device_type):  # offloaded to the CPU
            shard = shard.to(kind)
        whole: torch.Tensor = shard.full_tensor()
    return whole
