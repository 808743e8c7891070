"""Finds the tokenizer and the defaults of the model that a server runs, so that requests can be prepared here."""

import logging
import os
from pathlib import Path
from typing import Any

from framework import InvalidRequestError, LoadError
from framework.backend import Checkpoint, LocalOptions, ModelText, context_length, given_tokenizer
from framework_remote.options import RemoteOptions
from framework_remote.server_info import ServerInfo

logger = logging.getLogger("framework.remote")


def _could_be_checkpoint(name: str) -> bool:
    """A bare name is usually a server's alias, which the hub has no business hearing."""
    return ("/" in name and not name.endswith(".gguf")) or Path(name).expanduser().is_dir()


def _find_checkpoint(model: str, server: ServerInfo, options: RemoteOptions) -> Checkpoint | LoadError:
    local = LocalOptions(**options.model_dump(include={"revision", "trust_remote_code"}), tokenizer=options.tokenizer)
    names = [model] if _could_be_checkpoint(model) else []
    if isinstance(options.tokenizer, str | os.PathLike):
        names.append(os.fspath(options.tokenizer))
    if server.checkpoint and not options.trust_remote_code:  # a server must not choose the code that runs here
        names.append(server.checkpoint)
    failures = []
    for name in dict.fromkeys(names):
        try:
            return Checkpoint(name, local)
        except LoadError as error:
            failures.append(error)
    return failures[0] if failures else LoadError(f"{model!r} names no checkpoint")


def find_model_text(
    model: str, server: ServerInfo, options: RemoteOptions, *, answers_in_ids: bool
) -> ModelText | None:
    """None, with the reason logged, where no tokenizer was given and none is found."""
    checkpoint = _find_checkpoint(model, server, options)
    config: dict[str, Any] = {}
    if isinstance(checkpoint, Checkpoint):
        tokenizer, generation_config = checkpoint.tokenizer(), checkpoint.generation_config()
        config = {**checkpoint.raw_config, **checkpoint.raw_config.get("text_config", {})}
        logger.info("the tokenizer and the defaults come from %s", checkpoint.name)
    elif options.tokenizer is None:
        logger.log(logging.WARNING if _could_be_checkpoint(model) else logging.INFO, "no tokenizer: %s", checkpoint)
        return None
    else:
        given = LocalOptions(tokenizer=options.tokenizer, trust_remote_code=options.trust_remote_code)
        tokenizer, generation_config = given_tokenizer(given), {}
        logger.warning("unset fields take neutral values, since there is no generation config: %s", checkpoint)

    stated = server.context or config.get("max_position_embeddings") or config.get("n_positions")
    if not (limit := stated or options.max_model_len):
        raise InvalidRequestError("neither the server nor a checkpoint says how long the context is; set max_model_len")
    return ModelText(
        tokenizer=tokenizer,
        generation_config=generation_config,
        vocab_size=config.get("vocab_size") or len(tokenizer),
        context=context_length(LocalOptions(max_model_len=options.max_model_len), limit),
        answers_in_ids=answers_in_ids,
    )
