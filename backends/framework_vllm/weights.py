"""New weights as a folder for vLLM's processes to read. vLLM writes them in place, so they are checked here first."""

import os
from collections.abc import Mapping
from tempfile import TemporaryDirectory
from typing import Any

from framework import InvalidRequestError
from framework.backend import Checkpoint, LocalOptions, explain_failures, load_pretrained, named_tensors


def stage_weights(given: Any, original: Checkpoint, options: LocalOptions) -> TemporaryDirectory[str]:
    """Saved by transformers, whose names in memory are not always those of the files that vLLM knows."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(**original.source)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=options.trust_remote_code)
    tensors, needed = _tensors(given, options), dict(model.named_parameters())
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name in sorted(needed.keys() - tensors.keys()):
        raise InvalidRequestError(f"the vllm backend needs every weight in an update, and {name} is missing")
    for name, tensor in tensors.items():
        if name not in shapes:
            raise InvalidRequestError(f"the model has no weight named {name!r:.120}")
        if tensor.shape != shapes[name]:
            raise InvalidRequestError(f"{name} must be a tensor of shape {list(shapes[name])}")
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - needed.keys()
    kept = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items() if name not in tied}
    model.load_state_dict(kept, strict=False, assign=True)
    model.tie_weights()
    folder = TemporaryDirectory(prefix="framework-weights-")
    with explain_failures("the new weights"):
        model.save_pretrained(folder.name)
    return folder


def _tensors(given: Any, options: LocalOptions) -> Mapping[str, Any]:
    import transformers

    if isinstance(given, str | os.PathLike):
        checkpoint = Checkpoint(given, LocalOptions(trust_remote_code=options.trust_remote_code))
        checkpoint.require_language_model()
        given = load_pretrained(checkpoint, transformers.AutoModelForCausalLM)
    return dict(named_tensors(given))
