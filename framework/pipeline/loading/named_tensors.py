"""Weights as users hand them over. Each is gathered or merged only when it is read, so the model is never copied."""

import functools
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from framework.contract.errors import InvalidRequestError, LoadError, one_line
from framework.pipeline.loading.lazy_weight import LazyWeight, lazy_weight
from framework.pipeline.loading.peft_models import merged_weights

if TYPE_CHECKING:
    import torch

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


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


def base_model(model: Any) -> Any:
    """The transformers model inside any wrappers, PEFT's too. PEFT's layers stay in it."""
    model = unwrapped(model)
    return unwrapped(model.get_base_model()) if hasattr(model, "get_base_model") else model


def plain_name(name: str) -> str:
    """Without what the wrappers of single layers add."""
    return _WRAPPER_NAMES.sub("", name).removesuffix(".")


def lazy_weights(given: Any, *, merge_adapters: bool = True) -> list[LazyWeight]:
    """From a model, a state dict, or pairs of a name and a tensor. The tensors must not change until they are read."""
    import torch

    if isinstance(given, torch.nn.Module):
        model = base_model(given)
        weights = [lazy_weight(plain_name(name), each) for name, each in _pairs(model.state_dict(keep_vars=True))]
        if merge_adapters:
            modules = {plain_name(name): each for name, each in model.named_modules(remove_duplicate=False)}
            weights = merged_weights(unwrapped(given), modules, weights)
    else:
        staging, weights = _Staging(), []
        for name, tensor in _pairs(given):
            weight = lazy_weight(name, tensor)
            # A generator that gathers a sharded model may yield one buffer again and again.
            may_change = isinstance(given, Iterator) and type(tensor) is torch.Tensor
            weights.append(staging.add(weight) if may_change else weight)
    # An engine reads on a stream of its own, where a trainer's last step may not have finished.
    for device in {weight.device for weight in weights if weight.device.type == "cuda"}:
        torch.cuda.current_stream(device).synchronize()
    return weights


def named_weights(given: Any) -> "Iterator[tuple[str, torch.Tensor]]":
    """Yields each whole tensor of a model or a state dict in turn: gathered from FSDP's shards, with LoRA merged.

    Gathering is a collective, so every rank of a sharded model must iterate to the end.
    """
    return ((weight.name, weight.read()) for weight in lazy_weights(given))


def named_tensors(given: Any, *, copy_to_cpu: bool = False) -> "list[tuple[str, torch.Tensor]]":
    """All of `named_weights` at once."""
    return [(name, each.to("cpu", copy=True) if copy_to_cpu else each) for name, each in named_weights(given)]


def _pairs(given: Any) -> "Iterator[tuple[str, torch.Tensor]]":
    import torch

    for pair in given.items() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [given]:
        match pair:
            case (str(name), torch.Tensor() as tensor):
                yield name, tensor
            case _:
                expected = "weights are a state dict, pairs of a name and a tensor, a model or a folder"
                raise InvalidRequestError(f"{expected}, not {' '.join(repr(pair).split()):.60}")


class _Staging:
    """Holds tensors that can be read only once, in a file with no name, which even a killed process does not leave."""

    @functools.cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the weights)
        weakref.finalize(self, file.close)
        return file

    def add(self, weight: LazyWeight) -> LazyWeight:
        import torch

        try:
            start = self._file.seek(0, 2)
            self._file.write(weight.read().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            where = f"weights from an iterator are staged in {tempfile.gettempdir()}"
            raise LoadError(f"{where}, which failed ({one_line(error)}); point TMPDIR at another disk") from error
        read = functools.partial(self._read, start, weight.shape, weight.dtype)
        return weight._replace(device=torch.device("cpu"), read=read, identity=object())

    def _read(self, start: int, shape: tuple[int, ...], dtype: "torch.dtype") -> "torch.Tensor":
        import torch

        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(start)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor
