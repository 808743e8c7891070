"""Activations and steering: what a step does to the residual stream, and who gets what it reads there."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from framework import UnsupportedError
from framework.decoding import Writer
from framework_native.kernels.hooks import LayerHook
from framework_native.scheduling.scheduler import ScheduledStep

_OWN_HOOKS = ("transformers", "accelerate", "peft", "torch.distributed")


def plan_hooks(step: ScheduledStep[Writer]) -> dict[int, LayerHook]:
    """By layer. Rows that share an edit get it together, in the place that it has in their requests' lists."""
    edits: dict[int, dict[tuple[int, int], tuple[Any, list[int]]]] = {}
    reads: dict[int, list[int]] = {}
    for writer, start, end, offset in _hooked_chunks(step):
        hooks = writer.generation.request.hooks
        assert hooks is not None
        for number, (edit, layers, positions) in enumerate(hooks.edits):
            if rows := [position + offset for position in positions.within(start, end)]:
                for layer in layers:
                    edits.setdefault(layer, {}).setdefault((number, id(edit)), (edit, []))[1].extend(rows)
        if rows := [position + offset for position in hooks.read_positions.within(start, end)]:
            for layer in hooks.read_layers:
                reads.setdefault(layer, []).extend(rows)
    return {
        layer: LayerHook([edits[layer][key] for key in sorted(edits.get(layer, ()))], reads.get(layer, []))
        for layer in edits.keys() | reads.keys()
    }


def record_activations(step: ScheduledStep[Writer], activations: Mapping[int, Any]) -> None:
    """`activations` has the rows that `plan_hooks` asked for."""
    taken = dict.fromkeys(activations, 0)
    for writer, start, end, _ in _hooked_chunks(step):
        hooks, log = writer.generation.request.hooks, writer.generation.activations
        if hooks and log and (positions := hooks.read_positions.within(start, end)):
            for layer in hooks.read_layers:
                taken[layer] = last = taken[layer] + len(positions)
                log.record(writer.indices[0], layer, positions, activations[layer][last - len(positions) : last])


def _hooked_chunks(step: ScheduledStep[Writer]) -> Iterator[tuple[Writer, int, int, int]]:
    """Each one's writer, its first position and the one after its last, and what turns a position into its row."""
    row = 0
    for sequence, (start, tokens, *_) in zip(step.sequences, step.plan.chunks, strict=True):
        if sequence.owner.generation.request.hooks is not None:
            yield sequence.owner, start, start + len(tokens), row - start
        row += len(tokens)


def refuse_forward_hooks(model: torch.nn.Module) -> None:
    """Only the weights are copied, so a hook would never run."""
    for name, module in model.named_modules():
        hooks: Sequence[Any] = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if any(not _is_own(hook) for hook in hooks):
            raise UnsupportedError(
                f"it cannot run the forward hook on {name or 'the model'}; remove it and use the config's "
                "activations and steering, or use the transformers backend"
            )


def _is_own(hook: Any) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", "")
    return any(f"{module}.".startswith(f"{package}.") for package in _OWN_HOOKS)
