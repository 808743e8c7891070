"""What decides an engine's answers, as JSON that a later process can compare. Keys, addresses and limits never do."""

import contextlib
import hashlib
import json
import os
import re
import uuid
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from framework.contract.errors import LoadError
from framework.contract.options import EngineOptions
from framework.contract.reports import EngineInfo
from framework.pipeline.loading.gguf.location import local_gguf
from framework.pipeline.loading.named_tensors import unwrapped
from framework.pipeline.prepare import defaults
from framework.pipeline.prepare.preparer import Preparer

UNIDENTIFIED = "unidentified:"

_MODEL_FILES = re.compile(
    r".*\.(safetensors|gguf|index\.json)|(\w+_)?model[\w-]*\.bin|(modeling|configuration|tokenization)_\w+\.py"
    r"|(\w+_)?(?<!generation_)(?<!tokenizer_)config\.json|tokenizer\.(json|model)|merges\.txt"
)
# Every other field of `info` is part of the fingerprint.
_OPERATIONAL_INFO = frozenset(
    {
        "version",
        "inner_version",
        "threads",
        "replicas",
        "tensor_parallel_size",
        "cuda_graphs",
        "matmuls",
        "products",
        "hidden_size",
        "task",
        "labels",
        "multi_label",
        "embedding_size",
        "prompts",
    }
)
# For options that no options class declares, such as vLLM's own arguments.
_OPERATIONAL_NAME = re.compile(
    r"key$|(^|api_|access_|hf_)token$|secret|passw|timeout|concurren|retries|per_minute|parallel_size$|^max_num_"
    r"|memory_utilization|enforce_eager|prefix_caching|(^|_)(keys?|auth|authorization|headers?|urls?|rate|threads)(_|$)"
)
_TOKENIZER_PROBE = " Seven QUICK foxes' 1234567 caf\u00e9s,  cafe\u0301s\n\n\tand \ufb01ve \u6771\u4eac \U0001f642!"


def digest(value: object) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def unidentified() -> str:
    """Stands in a fingerprint for what cannot be told from another of its kind. No two are equal."""
    return UNIDENTIFIED + uuid.uuid4().hex


class ModelOrigin:
    """Where a model's weights come from. Make it before they are read, so that it notices files that change later."""

    def __init__(self, model: Any, *, is_copied: bool = True) -> None:
        """`is_copied` says of a model in memory that the engine keeps its own copy of the weights."""
        self.name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._files = _model_files(self.name or "")
        self._stamps = _stamps(self._files)
        self._shared = None
        if self.name is None and not is_copied:
            with contextlib.suppress(TypeError):
                self._shared = weakref.ref(model)
        self._is_copied = is_copied or self.name is not None
        self._this_load = unidentified()
        self._digest: str | None = None

    @property
    def is_on_disk(self) -> bool:
        return bool(self._files)

    def weights(self, updates: int = 0) -> str | None:
        """A digest of every byte; None where only a name tells them, as a hub id with its revision does."""
        if not self._is_copied:  # the caller may train it in place
            return _digest_in_memory(self._shared and self._shared())
        if updates or self.name is None:
            return f"{self._this_load}+{updates}"
        if not self._files:  # a path on another machine may come to hold anything
            return self._this_load if self.name.startswith(("/", "./", "../", "~")) else None
        if self._digest is None:
            with contextlib.suppress(OSError), ThreadPoolExecutor(8) as pool:
                names = [path.name for path in self._files] if len(self._files) > 1 else []
                self._digest = digest([names, *pool.map(file_digest, self._files)])
            if self._digest is None or _stamps(self._files) != self._stamps:
                self._digest = self._this_load
        return self._digest


def note_load(engine: object, backend: str, origin: ModelOrigin, options: Mapping[str, Any]) -> None:
    """What `load_engine` was given, which an engine need not keep. Options are kept as digests: one may be a key."""
    deciding = {name: _option(value) for name, value in options.items() if not _OPERATIONAL_NAME.search(name)}
    base = getattr(getattr(engine, "info", None), "base_model", None)  # where the model is an adapter
    with contextlib.suppress(TypeError):
        vars(engine)["_framework_load"] = backend, origin, base and ModelOrigin(base), deciding


def fingerprint_of(
    engine: object, info: EngineInfo, options: EngineOptions, preparer: Preparer, updates: int | None
) -> dict[str, Any]:
    backend, origin, base, given = vars(engine).get("_framework_load") or (None, None, None, {})
    facts = {name: value for name, value in info.model_dump(mode="json").items() if name not in _OPERATIONAL_INFO}
    if origin is None or (origin.name not in (None, info.model) and info.model.startswith("/")):  # a server's own path
        origin = ModelOrigin(info.model)
    name = info.model or origin.name
    declared = {name: _option(value) for name, value in options.deciding().items()}
    facts |= {
        "backend": backend or info.backend,
        "model": None if origin.name is None or (origin.is_on_disk and name == origin.name) else name,  # it may move
        "weights": origin.weights(updates or 0) if name else unidentified(),
        "device": info.device and info.device.partition(":")[0],
        "options": {name: each for name, each in given.items() if name not in type(options).model_fields} | declared,
    }
    if base is not None:
        facts |= {"base_model": None if base.is_on_disk else base.name, "base_weights": base.weights()}
    if (text := preparer.text) is not None:
        templates = text.tokenizer.chat_template
        facts |= {
            "tokenizer": _tokenizer_digest(text.tokenizer),
            "chat_template": preparer.chat_template and digest(preparer.chat_template),
            "tool_template": digest(templates.get("tool_use")) if isinstance(templates, dict) else None,
            "eos_ids": sorted(defaults.eos_ids(text.generation_config, text.tokenizer)),
        }
        for name in ("response_template", "split_special_tokens"):  # which no probe of the tokenizer shows
            facts[name] = digest(setting) if (setting := getattr(text.tokenizer, name, None)) else None
        if text.pooler is not None:
            facts["pooling"] = text.pooler.digest()
    return {"tokenizer": None} | facts


def _option(value: object) -> str:
    try:
        return digest(json.dumps(value, sort_keys=True, default=os.fspath))
    except (TypeError, ValueError):
        return unidentified()


def _model_files(name: str) -> list[Path]:
    try:
        if splits := local_gguf(name):
            return [each.absolute() for each in splits]
        path = Path(name).expanduser().absolute()
        if path.is_file() or not name:
            return [path] if name else []
        return sorted(each for each in path.iterdir() if _MODEL_FILES.fullmatch(each.name) and each.is_file())
    except (LoadError, OSError, RuntimeError, ValueError):
        return []


def _stamps(files: list[Path]) -> list[tuple[int, int, int]] | None:
    with contextlib.suppress(OSError):
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, files)]
    return None


def _digest_in_memory(model: Any) -> str:
    import torch

    total = hashlib.sha256()
    try:
        for name, tensor in unwrapped(model).state_dict().items():
            total.update(f"{name}:{tensor.dtype}:{tuple(tensor.shape)}:".encode())
            total.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        settings = model.config.to_dict()
    except Exception:  # quantised, sharded or no torch module at all
        return unidentified()
    for name in ("_name_or_path", "transformers_version"):
        settings.pop(name, None)
    return digest([total.hexdigest(), repr(sorted(settings.items()))])


def _tokenizer_digest(tokenizer: Any) -> str:
    """By what it does, since the same tokenizer is serialised differently by each release of its library."""
    probe = tokenizer.encode(_TOKENIZER_PROBE, add_special_tokens=True, verbose=False)
    return digest([tokenizer.get_vocab(), sorted(tokenizer.all_special_ids), tokenizer.bos_token_id, list(probe)])
