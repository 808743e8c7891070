"""Whether a model embeds or classifies, and how. A setting that is not implemented is refused, never passed over."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn, get_args

from framework.contract.errors import InvalidRequestError, LoadError, UnsupportedError
from framework.contract.pooling import PoolingMode
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.pooling.pooler import ACTIVATIONS, Dense, Pooler

_TOKEN_CLASSIFIER = re.compile(r"For(TokenClassification|ProcessRewardModel)$")
_CLASSIFIER = re.compile(r"ForSequenceClassification$|^Qwen2ForRewardModel$")
# Older files have a switch for each mode. This is the order of concatenation.
_MODE_SWITCHES: Mapping[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_HARMLESS = ("max_seq_length", "do_lower_case", "unpad_inputs", "module_output_name", "transformer_task")


def read_pooler(origin: Checkpoint | Any, mode: PoolingMode | None = None) -> Pooler | None:
    """Of a checkpoint or a model in memory; None for a language model. `mode` is the option `pooling`."""
    files = origin if isinstance(origin, Checkpoint) else None
    if files is None:
        bare = origin.get_base_model() if hasattr(origin, "get_base_model") else getattr(origin, "_orig_mod", origin)
        names = [kind.__name__ for kind in type(bare).__mro__]
    else:
        names = files.raw_config.get("architectures") or []
    head = next((name for name in names if _CLASSIFIER.search(name) or _TOKEN_CLASSIFIER.search(name)), None)
    modules = _modules(files) if files else []
    if not (head or modules or mode):
        return None
    if head and mode:
        raise InvalidRequestError(f"pooling applies to embedding models, and this one is a {head}")

    config: Any = files.config() if files else origin.config
    pooler = _classifier(head, config) if head else Pooler(task="embed", modes=(mode or "mean",))
    if not head:
        pooler = replace(pooler, size=config.get_text_config().hidden_size)
    if files and modules:
        with explain_failures(f"the sentence-transformers files of {files.name}"):
            return _with_modules(pooler, files, modules, mode)
    return pooler


def _classifier(head: str, config: Any) -> Pooler:
    labels = tuple(str(name) for _, name in sorted(config.id2label.items()))
    saved = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    return Pooler(
        task="token_classify" if _TOKEN_CLASSIFIER.search(head) else "classify",
        model_class=head,
        labels=labels[:1] if head == "Qwen2ForRewardModel" else labels,  # whose code fixes their number
        multi_label=getattr(config, "problem_type", None) == "multi_label_classification",
        pad_token_id=getattr(config.get_text_config(), "pad_token_id", None),
        score_activation=_activation(
            saved or getattr(config, "sbert_ce_default_activation_function", None) or "Sigmoid"
        ),
    )


def _modules(files: Checkpoint) -> list[dict[str, Any]]:
    path = files.find_rare("modules.json")
    if path is None or b"sentence_transformers" not in (saved := path.read_bytes()):
        return []
    with explain_failures(f"modules.json of {files.name}"):
        return [dict(each) for each in json.loads(saved)]


def _with_modules(pooler: Pooler, files: Checkpoint, modules: list[dict[str, Any]], mode: PoolingMode | None) -> Pooler:
    kinds = [re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in modules]
    pattern = "Transformer Pooling( Dense| Dropout)*( Normalize)?" if pooler.task == "embed" else "Transformer"
    if not re.fullmatch(pattern, " ".join(kinds)) or modules[0]["path"]:
        _refuse("modules", ", ".join(kinds))
    pooler = _with_model_settings(pooler, files)
    for kind, module in zip(kinds, modules, strict=True):
        if kind not in ("Pooling", "Dense"):
            continue
        if ".." in module["path"] or module["path"].startswith("/"):
            raise LoadError(f"cannot load {files.name}: modules.json names a folder outside it")
        settings = files.read_json(files.require(f"{module['path']}/config.json"))
        if kind == "Pooling":
            modes = (mode,) if mode else _modes(settings)
            has_prompt = settings.get("include_prompt", True)
            pooler = replace(pooler, modes=modes, include_prompt=has_prompt, size=pooler.size * len(modes))
        else:
            dense = _dense(files, module["path"], settings, pooler.size)
            pooler = replace(pooler, dense=(*pooler.dense, dense), size=len(dense.weight))
    return replace(pooler, normalize=kinds[-1] == "Normalize")


def _with_model_settings(pooler: Pooler, files: Checkpoint) -> Pooler:
    paths = map(files.find, ("sentence_bert_config.json", "config_sentence_transformers.json"))
    encoder, whole = (files.read_json(path) if path else {} for path in paths)
    if set(modalities := encoder.pop("modality_config", None) or ["text"]) != {"text"}:
        _refuse("modalities", ", ".join(modalities))
    for name, value in encoder.items():
        if value and name not in _HARMLESS:
            _refuse(name, value)
    if whole.get("model_type", "SentenceTransformer") not in ("SentenceTransformer", "CrossEncoder"):
        _refuse("model_type", whole["model_type"])
    prompts, default = {name: text or "" for name, text in (whole.get("prompts") or {}).items()}, None
    if prompts.get(whole.get("default_prompt_name")):
        default = whole["default_prompt_name"]
        if pooler.task != "embed":
            _refuse("default_prompt_name", default)
    return replace(
        pooler,
        max_length=encoder.get("max_seq_length"),
        lowercase=bool(encoder.get("do_lower_case")),
        prompts=prompts,
        default_prompt_name=default,
        dimensions=whole.get("truncate_dim"),
        score_activation=_activation(whole.get("activation_fn") or pooler.score_activation),
    )


def _modes(settings: Mapping[str, Any]) -> tuple[PoolingMode, ...]:
    named: Any = settings.get("pooling_mode") or [mode for key, mode in _MODE_SWITCHES.items() if settings.get(key)]
    modes: Any = (named,) if isinstance(named, str) else tuple(named or ["mean"])
    if not set(modes) <= set(get_args(PoolingMode)):
        _refuse("pooling_mode", named)
    return tuple(modes)


def _dense(files: Checkpoint, folder: str, settings: Mapping[str, Any], inputs: int) -> Dense:
    import torch
    from safetensors.torch import load_file

    for name in ("module_input_name", "module_output_name", "use_residual"):
        if settings.get(name) not in (None, False, "sentence_embedding"):
            _refuse(name, settings[name])
    path = files.find(f"{folder}/model.safetensors")
    tensors = (
        load_file(path) if path else torch.load(files.require(f"{folder}/pytorch_model.bin"), "cpu", weights_only=True)
    )
    weight = tensors["linear.weight"].float().numpy().copy()
    if weight.shape[1] != inputs:
        raise LoadError(f"cannot load {files.name}: {folder} takes {weight.shape[1]} numbers, and would get {inputs}")
    bias = tensors["linear.bias"].float().numpy().copy() if settings.get("bias", True) else None
    return Dense(weight, bias, _activation(settings.get("activation_function", "Tanh")))


def _activation(path: str) -> str:
    if (name := path.rpartition(".")[2]) not in ACTIVATIONS:
        _refuse("activation", path)
    return name


def _refuse(name: str, value: object) -> NoReturn:
    raise UnsupportedError(f"it does not implement sentence-transformers' {name}: {value!s:.120}")
