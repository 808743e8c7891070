"""Joins the two ways in which config.json describes RoPE.

transformers 5 saves `rope_parameters`, and model cards tell users to add a `rope_scaling` block. transformers takes
that block in place of the other, and so resets theta.
"""

from collections.abc import Mapping
from typing import Any

_SHARED = ("rope_theta", "partial_rotary_factor")


def with_one_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as transformers must get it. Raises ValueError where its settings disagree."""
    joined = dict(config)
    text, added = config.get("text_config"), config.get("rope_scaling")
    if isinstance(text, dict) and added and _kind(added) != "default" and not _is_scaled(text, added):
        joined["text_config"] = text | {"rope_scaling": added}  # at the top, nothing would read it
        del joined["rope_scaling"]
    for name, value in joined.items():
        if name.endswith("_config") and isinstance(value, dict):
            joined[name] = with_one_rope(value)

    saved = joined.get("rope_parameters")
    if not (saved and isinstance(saved, dict)):
        return joined
    # Where each kind of layer has its own, the older settings are those of the layers without a window.
    is_by_layer = isinstance(saved.get("full_attention"), dict)
    parameters = saved["full_attention"] if is_by_layer else saved
    for name in _SHARED:
        _require_equal(name, name, joined.get(name), parameters.get(name))
    if (scaling := joined.get("rope_scaling")) and scaling != saved:
        parameters = _scaled(parameters, joined.pop("rope_scaling"))
        joined["rope_parameters"] = saved | {"full_attention": parameters} if is_by_layer else parameters
    return joined


def _is_scaled(config: Mapping[str, Any], scaling: Mapping[str, Any]) -> bool:
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return _kind(own) == _kind(scaling) and own.get("factor") == scaling.get("factor")


def _scaled(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    if _kind(parameters) != "default":
        _require_equal("rope_scaling's type", "rope_type", _kind(scaling), _kind(parameters))
    settings = {name: value for name, value in scaling.items() if name not in ("type", "rope_type")}
    for name, value in settings.items():
        _require_equal(f"rope_scaling.{name}", name, value, parameters.get(name))
    kept = {name: value for name, value in parameters.items() if name != "type"}
    return kept | settings | {"rope_type": _kind(scaling)}


def _kind(parameters: Mapping[str, Any]) -> str:
    kind: str = parameters.get("rope_type") or parameters.get("type") or "default"
    return "default" if kind == "mrope" else kind  # which is about images, and scales nothing


def _require_equal(older: str, name: str, written: Any, saved: Any) -> None:
    if None not in (written, saved) and written != saved:
        raise ValueError(f"{older} is {written!r:.60}, but rope_parameters.{name} is {saved!r:.60}; keep one of them")
