"""What format 1 recorded of an engine."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.contract.base import BaseInferEngine
from framework.runtime.bare import BareEngine
from framework.runtime.fingerprint import digest

_MODEL_FILES = re.compile(r".*\.(safetensors|bin|gguf)|config\.json|tokenizer\.(json|model)")
_SAMPLES, _SAMPLE_BYTES = 256, 4096
_HOW_IT_RUNS = re.compile(
    r"key$|token$|secret|passw|timeout|concurren|retries|per_minute"
    r"|(^|_)(keys?|auth|authorization|headers?|urls?|rate|threads)(_|$)"
)


def _checkpoint(name: object) -> object:
    """A folder is known by samples of its files: it may move, or be trained on in place, and it may be huge."""
    try:
        folder = Path(name).expanduser() if isinstance(name, str | Path) and name else None
        files = sorted(path for path in folder.iterdir() if _MODEL_FILES.fullmatch(path.name)) if folder else []
    except (OSError, RuntimeError):
        files = []
    if not files:
        return name if name is None else str(name)
    total = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        total.update(f"{path.name}:{size}:".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                total.update(file.read(_SAMPLE_BYTES))
    return "sha256:" + total.hexdigest()


def engine_identity(engine: BaseInferEngine, loaded_with: Mapping[str, Any]) -> dict[str, Any]:
    """`loaded_with` is the command's model, backend, options and controller, for an engine that does not tell them."""
    engine = engine.wrapped if isinstance(engine, BareEngine) else engine
    info = getattr(engine, "info", None)

    def told(name: str) -> Any:
        value = getattr(info, name, None)
        return loaded_with.get(name) if value in (None, "", "unknown") else value

    options = {} if info else loaded_with.get("options", {})
    return {
        "backend": told("inner_backend") or told("backend") or type(engine).__name__,
        "model": _checkpoint(told("model")),
        **{name: told(name) for name in ("revision", "dtype", "quantization", "controller")},
        "controller_arguments": told("controller_arguments") or {},
        "weight_version": getattr(engine, "weight_version", None) or None,
        "adapters": {f"adapter {name}": digest(each) for name, each in getattr(engine, "adapters", {}).items()},
        "options": {f"option {name}": digest(each) for name, each in options.items() if not _HOW_IT_RUNS.search(name)},
    }
