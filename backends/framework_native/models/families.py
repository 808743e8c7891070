"""Finds a model's family among those that plugins have registered, the bundled ones included."""

import logging
import pkgutil
from typing import Any

from framework import UnsupportedError
from framework.backend import Checkpoint, LocalOptions, registered
from framework_native.family import Family
from framework_native.models.architecture import Architecture
from framework_native.models.formats.choice import read_format, without_quantisation
from framework_native.models.settings import Settings

logger = logging.getLogger("framework.native")


def describe(checkpoint: Checkpoint, options: LocalOptions) -> Architecture:
    """Raises UnsupportedError for anything in the config that the decoder does not implement."""
    _family(checkpoint.raw_config.get("model_type"))  # before transformers is asked, which may not know the type
    if options.trust_remote_code and any("AutoModel" in name for name in checkpoint.raw_config.get("auto_map", {})):
        raise UnsupportedError("it cannot run a model's own code")
    read_format(checkpoint.raw_config)  # refuses an unknown one before any weights are downloaded
    return describe_config(without_quantisation(checkpoint.config()), options)


def describe_config(config: Any, options: LocalOptions) -> Architecture:
    return describe_settings(Settings(config.to_dict()), options.max_model_len)


def describe_settings(settings: Settings, max_model_len: int | None) -> Architecture:
    description = _family(settings.take("model_type")).describe
    settings.expect("is_causal", True)
    for name in ("num_labels", "sentence_transformers", "sbert_ce_default_activation_function"):  # a classifier's
        settings.take(name, None)
    function = pkgutil.resolve_name(description) if isinstance(description, str) else description
    architecture: Architecture = function(settings, max_model_len)
    settings.refuse_unread()
    return architecture


def _family(model_type: Any) -> Family:
    families = registered("register_families", Family)
    own = [family for family in families if family.model_type == model_type]
    if not own:
        known = ", ".join(dict.fromkeys(family.model_type for family in families))
        raise UnsupportedError(f"it runs {known}, and this model's type is {str(model_type)!r}")
    if len(own) > 1:
        logger.warning("several plugins describe the family %s; %s is used", model_type, own[0].describe)
    return own[0]
