"""Weights as users hand them over."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from framework.contract.errors import InvalidRequestError

if TYPE_CHECKING:
    import torch


def unwrapped(model: Any) -> Any:
    """Without the wrappers of DistributedDataParallel and torch.compile, which would show in its weights' names."""
    import torch

    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        elif isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
            model = model._orig_mod
        else:
            return model


def named_tensors(given: Any, *, copy_to_cpu: bool = False) -> "list[tuple[str, torch.Tensor]]":
    """From a model, a state dict, or pairs of a name and a tensor."""
    import torch

    if isinstance(given, torch.nn.Module):
        given = unwrapped(given).state_dict()
    pairs = []
    for pair in given.items() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [given]:
        match pair:
            case (str(name), torch.Tensor() as tensor) if copy_to_cpu:
                pairs.append((name, tensor.detach().to("cpu", copy=True)))
            case (str(name), torch.Tensor() as tensor):
                # A generator that gathers a sharded model may yield one buffer again and again.
                may_change = isinstance(given, Iterator) and type(tensor) is torch.Tensor
                pairs.append((name, tensor.clone() if may_change else tensor))
            case _:
                expected = "weights are a state dict, pairs of a name and a tensor, a model or a folder"
                raise InvalidRequestError(f"{expected}, not {' '.join(repr(pair).split()):.60}")
    return pairs
