"""Replacing a transformers model's weights in place."""

import os
from typing import Any

import torch

from framework import InvalidRequestError
from framework.backend import Checkpoint, LocalOptions, named_tensors, unknown_name
from framework_transformers.loading import load_model


def checked_update(model: Any, given: Any, options: LocalOptions) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of the model's tensors that is to change, with its new values. It changes nothing itself."""
    if isinstance(given, str | os.PathLike):
        dtype = str(model.dtype).removeprefix("torch.")
        options = options.model_copy(update={"revision": None, "device": "cpu", "dtype": dtype})
        checkpoint = Checkpoint(given, options)
        given = load_model(checkpoint, checkpoint.config(), options)
    own = {_bare(name): each for name, each in model.state_dict().items()}
    updates: dict[object, tuple[str, torch.Tensor, torch.Tensor]] = {}
    for name, tensor in named_tensors(given):
        if (target := own.get(_bare(name))) is None:
            raise InvalidRequestError(unknown_name("tensor", name, own)[:300])
        if tensor.shape != target.shape:
            raise InvalidRequestError(f"{name} is {tuple(tensor.shape)}, but the model's is {tuple(target.shape)}")
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if tensor.is_meta or not is_plain or tensor.is_floating_point() != target.is_floating_point():
            raise InvalidRequestError(f"{name} must be a whole, plain tensor of the model's kind of number")
        first, _, earlier = updates.setdefault((target.device, target.data_ptr(), target.shape), (name, target, tensor))
        if earlier.data_ptr() != tensor.data_ptr() and not torch.equal(earlier, tensor.to(earlier)):
            raise InvalidRequestError(f"{first} and {name} are one tensor in the model, but their new values differ")
    if not updates:
        raise InvalidRequestError("the new weights are empty")
    return [(target, tensor.detach()) for _, target, tensor in updates.values()]


def _bare(name: str) -> str:
    """Without what DistributedDataParallel and torch.compile add."""
    return name.replace("_orig_mod.", "").removeprefix("module.")
