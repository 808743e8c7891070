"""A model's vision tower and connector, without its text decoder."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch

from framework import InvalidRequestError, LoadError
from framework.backend import available_cores, unknown_name
from framework_native.kernels.choice import instruction_sets
from framework_native.options import NativeOptions
from framework_native.vision.placing import Features

_LAYOUT = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")  # what differs between releases of transformers
_TEXT_SIDE = ("model.text_model.", "model.language_model.", "lm_head.")


class Tower:
    def __init__(
        self, config: Any, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype, device: str, options: NativeOptions
    ) -> None:
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        config, kind = _without_decoder(config), MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        with torch.device("meta"):
            shapes = {name: tensor.shape for name, tensor in kind(config).state_dict().items()}
        given, state = {_LAYOUT.sub("", name): tensor for name, tensor in tensors.items()}, {}
        for name, shape in shapes.items():
            tensor = torch.zeros(shape) if name.startswith(_TEXT_SIDE) else given.get(_LAYOUT.sub("", name))
            if tensor is None or tensor.shape != shape:
                raise LoadError(f"the vision tower's weights lack {name} of shape {tuple(shape)}")
            state[name] = tensor.to("cpu", dtype, copy=True)
        self._model = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype).to(device).eval()
        own = self._model.state_dict().items()
        self._tensors = {_LAYOUT.sub("", name): tensor for name, tensor in own if not name.startswith(_TEXT_SIDE)}
        self._options = options
        self._compile()

    def _compile(self) -> None:
        if (self._model.device.type, self._model.dtype) != ("cpu", torch.bfloat16):
            return
        asked = self._options.kernels
        if kernels := next((name for name in instruction_sets() if asked in ("auto", name)), None):
            from framework_native.vision.siglip import compile_encoders

            compile_encoders(self._model, kernels, self._options.threads or available_cores())

    @torch.no_grad()
    def features(self, inputs: Mapping[str, torch.Tensor]) -> Features:
        """Of one image."""
        model = self._model
        moved = {
            name: each.to(model.device, model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }
        output = model.model.get_image_features(**moved, return_dict=True)
        levels = output.pooler_output, *(output.get("deepstack_features") or ())
        vectors = torch.cat([torch.cat([part.reshape(-1, part.shape[-1]) for part in each]) for each in levels], dim=1)
        grid = None
        if "image_grid_thw" in inputs:
            grid = (inputs["image_grid_thw"][0, 1:] // model.config.vision_config.spatial_merge_size).tolist()
        return Features(vectors.to("cpu", torch.float32).numpy(), grid)

    def check(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if name.endswith("position_ids"):  # a buffer that older checkpoints saved
                continue
            if (own := self._tensors.get(_LAYOUT.sub("", name))) is None:
                raise InvalidRequestError(unknown_name("tensor", name, self._tensors)[:300])
            if own.shape != tensor.shape:
                raise InvalidRequestError(f"{name} is {tuple(tensor.shape)}, but the model's is {tuple(own.shape)}")

    @torch.inference_mode()  # which may write to any tensor, also one that was made in that mode
    def update(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """With tensors that passed `check`."""
        for name, tensor in tensors.items():
            if (own := self._tensors.get(_LAYOUT.sub("", name))) is not None:
                own.copy_(tensor)
        self._compile()


def _without_decoder(config: Any) -> Any:
    config = copy.deepcopy(config)
    text = config.text_config
    text.num_hidden_layers, text.vocab_size = 0, 1
    text.pad_token_id = text.bos_token_id = text.eos_token_id = None
    if getattr(text, "layer_types", None):
        text.layer_types = []
    if config.model_type == "gemma4":
        config.audio_config, text.hidden_size_per_layer_input, text.num_kv_shared_layers = None, 0, 0
    config.tie_word_embeddings = text.tie_word_embeddings = False
    if "pad_token_id" in vars(config):
        config.pad_token_id = None
    return config
