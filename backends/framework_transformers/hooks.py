"""Activations and steering, as forward hooks that last for one pass."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from framework.decoding import Writer


class ResidualStream(NamedTuple):
    embedding: torch.nn.Module
    layers: Sequence[torch.nn.Module]
    shape: tuple[int, int]  # layers and hidden size
    takes_embeds: bool


def find_residual_stream(model: Any) -> ResidualStream | None:
    """None where the layers cannot be told, or where they carry more than one stream."""
    config = model.config.get_text_config()
    count, width = (getattr(config, name, None) for name in ("num_hidden_layers", "hidden_size"))
    if model.config.is_encoder_decoder or getattr(config, "altup_num_inputs", None) or not (count and width):
        return None
    modules = [*model.get_decoder().modules(), *model.modules()]
    layers = next((each for each in modules if isinstance(each, torch.nn.ModuleList) and len(each) == count), None)
    if layers is None:
        return None
    embedding = model.get_input_embeddings()
    reads_ids = getattr(config, "hidden_size_per_layer_input", None)
    takes_embeds = getattr(embedding, "embedding_dim", None) == width and not reads_ids
    return ResidualStream(embedding, list(layers), (count, width), takes_embeds)


@contextlib.contextmanager
def hooked(stream: ResidualStream | None, writers: Sequence[Writer], ends: Sequence[int]) -> Iterator[None]:
    """For a pass whose rows are these writers', padded on the left, and end before these positions."""
    if stream is None:
        yield
        return
    wanted: set[int] = set()
    for hooks in filter(None, (writer.generation.request.hooks for writer in writers)):
        wanted.update(hooks.read_layers, *(edit.layers for edit in hooks.edits))
    with contextlib.ExitStack() as stack:
        for layer in wanted:
            hook = functools.partial(_hook, threading.get_ident(), layer, writers, ends)
            stack.enter_context(stream.layers[layer].register_forward_hook(hook, prepend=True))
        if any(writer.generation.request.embeds_digest for writer in writers):
            hook = functools.partial(_replace_embeddings, threading.get_ident(), writers, ends)
            stack.enter_context(stream.embedding.register_forward_hook(hook, prepend=True))
        yield


def _replace_embeddings(thread: int, writers: Sequence[Writer], ends: Sequence[int], *call: Any) -> None:
    """Some rows of a batch have ids and others embeddings, which `inputs_embeds` cannot say."""
    if threading.get_ident() != thread:
        return
    for rows, writer, end in zip(call[-1], writers, ends, strict=True):
        start, given = end - len(rows), writer.generation.request.source.prompt_embeds
        if given is not None and len(own := given[max(start, 0) : end]):
            rows[max(-start, 0) :][: len(own)] = torch.tensor(own).to(rows)


def _hook(thread: int, layer: int, writers: Sequence[Writer], ends: Sequence[int], *call: Any) -> None:
    if threading.get_ident() != thread:  # the caller may be running the same model
        return
    output = call[-1]
    stream = output if isinstance(output, torch.Tensor) else output[0]
    for rows, writer, end in zip(stream, writers, ends, strict=True):
        if (hooks := writer.generation.request.hooks) is None:
            continue
        start = end - len(rows)  # negative over the padding
        for edit, layers, positions in hooks.edits:
            if layer in layers and (places := [at - start for at in positions.within(start, end)]):
                own = type(edit)(*(None if each is None else torch.tensor(each, device=rows.device) for each in edit))
                rows[places] = own.apply(rows[places].float()).to(rows.dtype)
        log, read = writer.generation.activations, hooks.read_positions.within(start, end)
        if log and read and layer in hooks.read_layers:
            log.record(writer.indices[0], layer, read, rows[[at - start for at in read]].float().cpu().numpy())
