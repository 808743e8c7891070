"""Reads a model's config so that no setting can be ignored by accident."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from framework import UnsupportedError

# Settings with no effect on a forward pass at inference.
_HARMLESS = re.compile(
    r"""
    _.* | .*_version | .*_token_ids? | .*dropout | .*_pdrop | .*name_or_path | model_name | model_type | architectures
    | auto_map | (torch_)?dtype | initializer_range | use_cache | return_dict | output_.* | id2label | label2id
    | summary_.* | task_specific_params | problem_type | tokenizer_class | chunk_size_feed_forward | pretraining_tp
    | gradient_checkpointing | attn_implementation | transformers\.js_config | is_llama_config | unsloth_.* | n_ctx
    | max_sequence_length | is_decoder | do_sample | temperature | top_[kp] | repetition_penalty | max_length
    | length_penalty | num_beams | num_beam_groups | num_return_sequences | typical_p | cache_implementation
    | router_aux_loss_coef | router_jitter_noise | transformers_weights
    """,
    re.VERBOSE,
)

_REQUIRED: Any = object()


class Settings:
    def __init__(self, values: Mapping[str, Any], where: str = "") -> None:
        self._unread = dict(values)
        self._where = where

    def take(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self._unread.pop(name, None)
        if value is None and default is _REQUIRED:
            raise UnsupportedError(f"it needs the setting {self._where}{name}")
        return default if value is None else value

    def ignore(self, *names: str) -> None:
        """Settings that published configs carry, and that change nothing."""
        for name in names:
            self._unread.pop(name, None)

    def give(self, name: str, value: Any) -> None:
        """For a family that spells a common setting in its own way."""
        self._unread[name] = value

    def take_rest(self) -> dict[str, Any]:
        rest, self._unread = self._unread, {}
        return rest

    def expect(self, name: str, implemented: Any) -> None:
        if (value := self.take(name, implemented)) != implemented:
            self.refuse(name, value)

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise UnsupportedError(f"it does not implement the setting {self._where}{name}={value!r:.80}")

    def refuse_unread(self) -> None:
        """A setting that is null, false or empty asks for nothing. Any other that nobody read is refused."""
        for name, value in self._unread.items():
            if value and not _HARMLESS.fullmatch(name):
                self.refuse(name, value)
