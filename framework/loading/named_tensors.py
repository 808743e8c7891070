"""Weights as users hand them over."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from framework.errors import InvalidRequestError

if TYPE_CHECKING:
    import torch


def named_tensors(given: Any) -> "list[tuple[str, torch.Tensor]]":
    """From a state dict, or pairs of a name and a tensor."""
    import torch

    pairs = []
    for pair in given.items() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [given]:
        match pair:
            case (str(name), torch.Tensor() as tensor):
                # A generator that gathers a sharded model may yield one buffer again and again.
                may_change = isinstance(given, Iterator) and type(tensor) is torch.Tensor
                pairs.append((name, tensor.clone() if may_change else tensor))
            case _:
                expected = "weights are a state dict, pairs of a name and a tensor, a model or a folder"
                raise InvalidRequestError(f"{expected}, not {' '.join(repr(pair).split()):.60}")
    return pairs
