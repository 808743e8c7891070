"""What comes with a model's weights: its tokenizer, its generation config and, if it sees, its image processor."""

import copy
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from framework.contract.errors import InferError, InvalidRequestError, UnsupportedError, missing_extra, one_line
from framework.contract.options import LocalOptions
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.tokenizers import given_tokenizer
from framework.pipeline.vision.pixels import has_pillow
from framework.pipeline.vision.prompts import ImagePrompts

_QWEN_IMAGES = "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
_QWEN3 = "qwen3_vl.processing_qwen3_vl:Qwen3VLProcessor", _QWEN_IMAGES
# The classes of processors that also take videos, and of their image processors.
_WITH_VIDEO = {
    "qwen2_5_vl": ("qwen2_5_vl.processing_qwen2_5_vl:Qwen2_5_VLProcessor", _QWEN_IMAGES),
    "qwen3_vl": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "gemma4": (
        "gemma4.processing_gemma4:Gemma4Processor",
        "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil",
    ),
}


class Companions(NamedTuple):
    tokenizer: Any
    generation_config: Mapping[str, Any]
    images: ImagePrompts | None


def load_companions(origin: Checkpoint | Any, options: LocalOptions, image_config: Any = None) -> Companions:
    """Of a checkpoint or a model in memory. `image_config` is the config of a model that is to take images."""
    if isinstance(origin, Checkpoint):
        tokenizer, generation_config = origin.tokenizer(), origin.generation_config()
    elif options.tokenizer is None:
        raise InvalidRequestError("a model in memory needs its tokenizer: load_engine(model, tokenizer=...)")
    else:
        settings = getattr(origin, "generation_config", None)
        tokenizer, generation_config = given_tokenizer(options), settings.to_diff_dict() if settings else {}
    if image_config is None:
        return Companions(tokenizer, generation_config, None)
    processor = _processor(origin, options, image_config)
    return Companions(tokenizer, generation_config, ImagePrompts(processor, image_config.image_token_id))


def _processor(origin: Checkpoint | Any, options: LocalOptions, config: Any) -> Any | InferError:
    if not has_pillow():
        return missing_extra("reading images", "images")
    if hasattr(options.tokenizer, "image_processor"):
        return copy.deepcopy(options.tokenizer)
    if not isinstance(origin, Checkpoint):
        return UnsupportedError("a model in memory takes images only if its processor is given as tokenizer=")
    from transformers import AutoProcessor

    try:
        if config.model_type in ("idefics3", "smolvlm"):
            return _idefics3_processor(origin)
        if config.model_type in _WITH_VIDEO:
            return _processor_without_video(origin, config.model_type)
        return AutoProcessor.from_pretrained(
            **origin.source, backend="pil"
        )  # so the pixels are the same with torchvision
    except Exception as error:
        return UnsupportedError(f"the image processor of {origin.name} did not load: {one_line(error)}")


def _processor_without_video(checkpoint: Checkpoint, model_type: str) -> Any:
    """Put together here, since a video processor needs torchvision."""
    from transformers import AutoTokenizer

    whole, images = (pkgutil.resolve_name(f"transformers.models.{name}") for name in _WITH_VIDEO[model_type])
    parts = dict.fromkeys(whole.get_attributes())
    parts["image_processor"] = images.from_pretrained(**checkpoint.source)
    parts["tokenizer"] = AutoTokenizer.from_pretrained(**checkpoint.source)
    return type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})(**parts)


def _idefics3_processor(checkpoint: Checkpoint) -> Any:
    """Put together here, since SmolVLM2's own needs torchvision for videos, and older releases ask for it anyway."""
    from transformers import AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    path = checkpoint.find("processor_config.json")
    settings = checkpoint.read_json(path) if path else {}
    return Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(**checkpoint.source),
        AutoTokenizer.from_pretrained(**checkpoint.source),
        **{name: settings[name] for name in ("image_seq_len",) if name in settings},
    )
