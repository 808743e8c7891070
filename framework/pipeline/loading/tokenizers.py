"""Loading a tokenizer with its chat template, or taking the caller's."""

import contextlib
import copy
import os
from typing import Any

from framework.contract.errors import InvalidRequestError, LoadError
from framework.contract.options import LocalOptions
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.files import ModelFiles


def given_tokenizer(options: LocalOptions) -> Any:
    tokenizer = options.tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        name, files = os.fspath(tokenizer), None
        with contextlib.suppress(LoadError):  # transformers says what is wrong, or does without that file
            files = ModelFiles(name, None, "tokenizer_config.json")
        source = {"pretrained_model_name_or_path": name, "trust_remote_code": options.trust_remote_code}
        return load_tokenizer(name, source, files, options)
    if hasattr(tokenizer, "image_processor") or hasattr(tokenizer, "feature_extractor"):
        processor, tokenizer = tokenizer, copy.deepcopy(tokenizer.tokenizer)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        return tokenizer
    if not hasattr(tokenizer, "apply_chat_template"):
        raise InvalidRequestError(f"tokenizer must be a transformers tokenizer or its name, not {tokenizer!r:.60}")
    # A tokenizer remembers the truncation of its last call, so sharing the caller's could cut prompts short.
    return copy.deepcopy(tokenizer)


def load_tokenizer(name: str, source: dict[str, Any], files: ModelFiles | None, options: LocalOptions) -> Any:
    from transformers import AutoTokenizer

    with explain_failures(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(**source)
    # With no vocabulary file, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise LoadError(f"cannot load {name}: its tokenizer files (tokenizer.json) are missing")
    if files and options.chat_template is None:
        tokenizer.chat_template = _processor_template(files) or tokenizer.chat_template
    tokenizer.chat_template = _without_bom(tokenizer.chat_template)
    return tokenizer


def _without_bom(template: Any) -> Any:
    """transformers keeps the mark that an editor saved the file with, and it would begin every prompt."""
    if isinstance(template, dict):
        return {name: _without_bom(each) for name, each in template.items()}
    return template.removeprefix("\ufeff") if isinstance(template, str) else template


def _processor_template(files: ModelFiles) -> str | None:
    """Older checkpoints of models that see or hear keep their template where only the processor looks."""
    for name in ("processor_config.json", "chat_template.json"):
        if (path := files.find_rare(name)) and (template := files.read_json(path).get("chat_template")):
            newer = files.find_rare("chat_template.jinja")
            if newer and newer.read_text(encoding="utf-8-sig").split() != str(template).split():
                raise LoadError(
                    f"cannot load {files.name}: {name} and {newer.name} hold different chat templates; "
                    "delete one, or choose with the option chat_template"
                )
            return str(template)
    return None
