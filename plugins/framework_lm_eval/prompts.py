"""From lm-eval's texts to token ids, by the rules of its `hf` model."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from framework import InferEngine, InferRequest, InvalidRequestError, UnsupportedError
from framework.backend import ControlTokens, ModelText, Vocabulary

# lm-eval wants a conversation as one text. Where only the server has the template, it is carried as JSON behind this.
_CONVERSATION = "\x00conversation\x00"
_SAMPLE = [{"role": "user", "content": "a"}]
_KEPT_TEXTS = 16  # a question's choices come together


class Prompts:
    def __init__(
        self,
        engine: InferEngine,
        add_bos_token: bool | None,
        prefix_token_id: int | None,
        template_variables: Mapping[str, Any],
    ) -> None:
        self._engine = engine
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._variables = dict(template_variables)
        self._encode_context = functools.lru_cache(_KEPT_TEXTS)(self.encode)

    @property
    def has_tokenizer(self) -> bool:
        return self._engine.model_text is not None

    @property
    def text(self) -> ModelText:
        if self._engine.model_text is None:
            raise UnsupportedError("with no tokenizer, only generate_until tasks run; pass tokenizer= in model_args")
        return self._engine.model_text

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.text.tokenizer, self.text.vocab_size)

    @functools.cached_property
    def prefix(self) -> int:
        """What stands before a text that has no context."""
        tokenizer = self.text.tokenizer
        for token_id in (self._prefix_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id):
            if token_id is not None:
                return int(token_id)
        raise InvalidRequestError("the tokenizer has no BOS or EOS; pass prefix_token_id in model_args")

    @functools.cached_property
    def _prefix_text(self) -> str:
        return self._engine.detokenize([self.prefix])

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self.text.tokenizer, [self._engine.preparer.chat_template or ""])

    def encode(self, text: str) -> list[int]:
        adds_special = self._add_bos_token is not False and not text.startswith(self._prefix_text)
        plain = self._controls.unescape(text)
        ids = self._engine.tokenize(InferRequest(prompt=plain) if adds_special else plain)
        if plain == text:
            return ids
        bare = self._engine.tokenize(plain)
        start = ids.index(bare[0])
        return [*ids[:start], *self._controls.encode(text), *ids[start + len(bare) :]]

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if not context:
            ids = self._engine.tokenize(continuation)
            return [self.prefix], ids[1:] if ids[:1] == [self.prefix] else ids
        bare = context.rstrip()
        if self.text.encoder_decoder:
            return self._encode_context(bare), self._engine.tokenize(context[len(bare) :] + continuation)
        first, whole = self._encode_context(bare), self.encode(context + continuation)
        if continuation and len(whole) <= len(first):  # one token spans the two, where `hf` fails
            first = whole[:-1]
        return first or [self.prefix], whole[len(first) :]

    def render(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
        fields = {"continue_final_message": not add_generation_prompt, "chat_template_kwargs": self._variables}
        if not self.has_tokenizer:
            return _CONVERSATION + json.dumps({"messages": messages, **fields}, ensure_ascii=False)
        if (text := self._as_text(InferRequest(messages, **fields))) is None:
            # A message spells a control token. It goes through lm-eval in disguise, and `encode` keeps it text.
            escape = self._controls.escape
            disguised = [
                m if m["role"] == "assistant" else escape(m, keep_tags=m["role"] == "system") for m in messages
            ]
            text = self._as_text(InferRequest(disguised, **fields))
        if text is None:
            raise UnsupportedError("no text gives exactly this chat template's ids")
        return text

    def _as_text(self, request: InferRequest) -> str | None:
        """A text that has the request's ids."""
        ids = self._engine.tokenize(request)
        if self._engine.tokenize(text := self._engine.detokenize(ids)) == ids:
            return text
        if (template := self._engine.preparer.chat_template) is None:
            return None
        text = self.text.tokenizer.apply_chat_template(
            request.messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=not request.continue_final_message,
            continue_final_message=request.continue_final_message,
            **self._variables,
        )
        return str(text) if self._engine.tokenize(text) == ids else None

    def as_written(self, context: str) -> InferRequest:
        """For a server that keeps the tokenizer to itself."""
        if context.startswith(_CONVERSATION):
            return InferRequest(**json.loads(context.removeprefix(_CONVERSATION)))
        return InferRequest(prompt=context)

    def template_digest(self) -> str:
        facts = [self._engine.preparer.chat_template, self._variables, self.render(_SAMPLE, add_generation_prompt=True)]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
