"""Puts an adapter into a transformers model through peft, with no tensor made up or left out."""

import importlib.util
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from framework.contract.errors import InvalidRequestError, UnsupportedError, missing_extra
from framework.pipeline.loading.adapter_files import PEFT_PREFIX

if TYPE_CHECKING:
    import torch

# With resized embeddings peft also saves its wrappers' own tensors, and does not read them back. It reads
# a learned prompt by another way.
_REPEATED = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.|^prompt_embeddings$")
# They moved a part of the base into the adapter, chosen at random or from data, so peft cannot take it out again.
_UNREPEATABLE_STARTS = ("pissa_niter", "lora_ga", "corda", "astra")
_TABLE = r"(\.(token_adapter\.)?base_layer)?\.weight"


def require_peft() -> None:
    if not importlib.util.find_spec("peft"):
        raise missing_extra("an adapter on the transformers backend", "peft")


def require_repeatable_start(settings: Mapping[str, Any]) -> None:
    if str(start := settings.get("init_lora_weights")).startswith(_UNREPEATABLE_STARTS):
        raise UnsupportedError(
            f"init_lora_weights={start!r} changed the base in a way that cannot be repeated; merge the adapter where "
            "it was trained, or save it there with path_initial_model_for_weight_conversion"
        )


def with_adapter(model: Any, settings: Mapping[str, Any], tensors: "Mapping[str, torch.Tensor]") -> Any:
    """A PeftModel. It changes `model`, but writes into none of its tensors, which another model may share."""
    require_peft()
    import peft
    import torch

    if settings.get("use_dora"):
        _keep_readable(model)
    # Megatron's settings are for layers that no transformers model has, and name a module for peft to import.
    own = {name: value for name, value in settings.items() if not name.startswith("megatron_")}
    config = peft.PeftConfig.from_peft_type(**own | {"inference_mode": True, "base_model_name_or_path": None})
    with torch.random.fork_rng(devices=[]):  # peft starts with random weights, and the caller's seed is the caller's
        adapted = peft.get_peft_model(model, config)
    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    for name in parameters.keys() & tensors.keys():  # the base's own biases and embeddings
        parameters[name].data = parameters[name].data.clone()
    try:
        report = peft.set_peft_model_state_dict(adapted, dict(tensors))
    except (KeyError, RuntimeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n\t")[:2][-1]
        raise InvalidRequestError(f"the adapter does not fit, and may be for another model: {problem}") from None
    if unused := [key for key in report.unexpected_keys if not _REPEATED.search(key)]:
        raise InvalidRequestError(f"the model has no place for the adapter's {min(unused)}; is it for another model?")
    missing = set(report.missing_keys)
    loaded = {id(each) for name, each in parameters.items() if name not in missing}
    for name, each in parameters.items():
        if "default" in name.split(".") and id(each) not in loaded and not config.is_prompt_learning:
            raise InvalidRequestError(f"the adapter has no weights for {name}; is it for another model?")
    return adapted.eval()


def _keep_readable(model: Any) -> None:
    """On some CPUs bitsandbytes repacks weights at their first use, and DoRA would then read nonsense from them."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise UnsupportedError(
                    "DoRA cannot read bitsandbytes' weights once they have run on this CPU; "
                    "load the adapter's folder as the model: load_engine(folder)"
                )
            module.support_avx512bf16_for_cpu = False


def as_part_of(model: Any, settings: Mapping[str, Any], tensors: "Mapping[str, torch.Tensor]") -> Any:
    """The model with the adapter's vocabulary, and the adapter merged into it where that loses nothing."""
    import torch

    known, rows = _rows(model), adapter_vocabulary(model, settings, tensors)
    if rows != known:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(rows, mean_resizing=False)
        for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            table.weight.data[known:] = torch.nan  # for the adapter to replace
    own_embedding, own_head = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = with_adapter(model, settings, tensors)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if rows > known:
        with torch.no_grad():
            added = embedding(torch.arange(known, rows, device=embedding.weight.device))
            if not added.isfinite().all() or (head is not None and not head(added[:1]).isfinite().all()):
                raise InvalidRequestError(
                    "the adapter adds tokens and lacks some of their weights; save it with save_embedding_layers=True"
                )
    is_quantised = getattr(model.config, "quantization_config", None)
    if is_quantised or _acts_on_text(settings) or settings.get("lora_bias"):
        return adapted
    is_tied = own_head is not None and own_head.weight is own_embedding.weight
    if is_tied and (embedding, head) != (own_embedding, own_head):  # merging into one table would change both
        own_head.weight = torch.nn.Parameter(own_head.weight.detach().clone(), requires_grad=False)
    return adapted.merge_and_unload(safe_merge=True)


def _acts_on_text(settings: Mapping[str, Any]) -> bool:
    """A learned prompt, or LoRA that starts at certain tokens. peft applies these anew in each forward pass."""
    return bool(settings.get("num_virtual_tokens") or settings.get("alora_invocation_tokens"))


def adapter_vocabulary(model: Any, settings: Mapping[str, Any], tensors: "Mapping[str, torch.Tensor]") -> int:
    """How many tokens the model had when the adapter was trained."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = "|".join(re.escape(name) for name, module in model.named_modules() if any(module is t for t in tables))
    for key, tensor in tensors.items():
        if re.fullmatch(f"{PEFT_PREFIX}({names}){_TABLE}", key):
            return len(tensor)
    trained = settings.get("trainable_token_indices") or []
    lists = trained.values() if isinstance(trained, dict) else [trained]
    return max([_rows(model), *(int(index) + 1 for each in lists for index in each)])


def _rows(model: Any) -> int:
    return int(model.get_input_embeddings().num_embeddings)
