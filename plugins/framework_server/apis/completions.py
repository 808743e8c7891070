"""/v1/completions"""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from framework import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
    InferRequest,
    RequestConfig,
    UnsupportedError,
)
from framework.backend import TokenLogprob
from framework.bodies import Fields, read_completion, set_once
from framework_server.apis.openai import OpenAIHandler, extra_fields, prompt_logprobs_body, usage_body
from framework_server.apis.prompts import as_batch, prompt_fields, prompt_token_at, require_shareable
from framework_server.handler import EngineCall, RequestContext


class _Offsets:
    """Where each token begins in a choice's text, in characters."""

    def __init__(self, start: int, hidden: frozenset[int]) -> None:
        self.at = start
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, token_id: int | None, token_bytes: bytes) -> int:
        at = self.at
        self.at += 0 if token_id in self._hidden else len(self._decoder.decode(token_bytes))
        return at


class CompletionHandler(OpenAIHandler):
    id_prefix = "cmpl"

    def __init__(self, fields: Fields, context: RequestContext) -> None:
        super().__init__(fields, model := context.model)
        (shared, given), self._echoes = read_completion(fields), fields.get("echo", bool)
        self._returns_prompt_logprobs = "prompt_logprobs" in given
        self._scores_echo = self._echoes and "logprobs" in given
        if self._scores_echo:
            if self._streams or given.get("prompt_logprobs_start"):
                raise UnsupportedError("echo with logprobs cannot go with stream or prompt_logprobs_start")
            set_once(given, "prompt_logprobs", given["top_logprobs"], "logprobs (with echo)")
        config = RequestConfig(**given, stream=self._streams)
        prompts, _ = as_batch("prompt", fields.require("prompt"), model)
        require_shareable(given, prompts, model)
        adds_special = fields.get("add_special_tokens", bool, True)
        fields.finish()

        requests = []
        for prompt in prompts:
            as_sent = prompt if adds_special or not isinstance(prompt, str) else model.tokenize(prompt)
            requests.append(
                InferRequest(**prompt_fields("prompt", as_sent), **shared, adapter=self._adapter, id=self._request_id)
            )
        self.calls = [EngineCall(*pair) for pair in zip(requests, model.configs_for(requests, config), strict=True)]
        self._finish_setup("text_completion")
        self._echoed = [self._echo(prompt) for prompt in prompts]
        self._special = model.vocabulary.special_ids if model.vocabulary else frozenset()
        self._offsets: dict[int, _Offsets] = {}  # of the choices that have begun

    def response_body(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        answered, choices = list(filter(None, responses)), []
        for number, response in enumerate(answered):
            scores = self._scores(response)
            echoed = self._echoed_logprobs(number, response) if self._scores_echo else {}
            for choice in response.choices:
                body = self._choice(number, choice, choice.message, response.prompt_token_ids)
                if echoed:
                    own = body["logprobs"] or {}
                    body["logprobs"] = {name: column + own.get(name, []) for name, column in echoed.items()}
                choices.append(body | scores)
        usage = usage_body([response.usage for response in answered])
        return {
            **self._header,
            "object": "text_completion",
            "choices": choices,
            "usage": usage,
            **extra_fields(answered),
        }

    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        prompt = self._prompts[number] if self._prompts else None
        for chunk in chunks:
            choices = [
                self._choice(number, choice, choice.delta, prompt) | self._scores(chunk) for choice in chunk.choices
            ]
            body = self._chunk(number, chunk, choices)
            if choices or body.get("usage"):
                yield body

    def _echo(self, prompt: str | list[int]) -> str:
        if not self._echoes:
            return ""
        return prompt if isinstance(prompt, str) else self._model.detokenize(prompt)

    def _scores(self, reply: ChatCompletionResponse | ChatCompletionStreamResponse) -> dict[str, Any]:
        if self._returns_prompt_logprobs and reply.prompt_logprobs is not None:
            return {"prompt_logprobs": prompt_logprobs_body(reply.prompt_logprobs)}
        return {}

    def _choice(self, number: int, choice: Any, message: Any, prompt: list[int] | None) -> dict[str, Any]:
        config, text, opening = self.calls[number].config, message.content or "", {}
        index = number * config.n + choice.index
        if index not in self._offsets:
            echoed = self._echoed[number]
            self._offsets[index] = _Offsets(len(echoed), self._special if config.skip_special_tokens else frozenset())
            text = echoed + text
            opening = {"seed": config.seed, **({"prompt_token_ids": prompt} if self._returns_ids else {})}
        logprobs = None
        if choice.logprobs is not None:
            entries, offsets = choice.logprobs.content, self._offsets[index]
            logprobs = self._columns(entries, [offsets.advance(each.token_id, bytes(each.bytes)) for each in entries])
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            **({"reasoning_content": message.reasoning_content} if message.reasoning_content else {}),
            **opening,
            **self._choice_extras(choice),
        }

    def _echoed_logprobs(self, number: int, response: ChatCompletionResponse) -> dict[str, list[Any]]:
        first = prompt_token_at(self._model, response.prompt_token_ids, 0)
        entries = [entry for entry in (response.prompt_logprobs or ())[1:] if entry is not None]
        if len(entries) + 1 != len(response.prompt_token_ids or ()):
            raise UnsupportedError("the engine did not score the whole prompt")
        text, offsets, places = self._echoed[number], _Offsets(0, frozenset()), []
        for token_id, token_bytes in [first, *((entry.token_id, bytes(entry.bytes)) for entry in entries)]:
            # The tokenizer may have added a BOS, or a space before the first word, which the text does not have.
            is_added = (token_id in self._special or offsets.at == 0) and not text.startswith(
                token_bytes.decode(errors="ignore"), offsets.at
            )
            shown = (b"" if token_id in self._special else token_bytes.removeprefix(b" ")) if is_added else token_bytes
            places.append(min(offsets.advance(token_id, shown), len(text)))
        columns = self._columns(entries, places[1:])
        opening = {"tokens": self._name(*first), "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
        return {name: [opening[name], *column] for name, column in columns.items()}

    def _columns(self, entries: Sequence[TokenLogprob], offsets: list[int]) -> dict[str, list[Any]]:
        return {
            "tokens": [self._name(entry.token_id, bytes(entry.bytes)) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [self._candidates(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _candidates(self, entry: TokenLogprob) -> dict[str, float]:
        """The chosen token is always among them. Two that read alike are kept apart by naming one by its id."""
        others = [each for each in entry.top_logprobs if (each.token_id, each.bytes) != (entry.token_id, entry.bytes)]
        named: dict[str, float] = {}
        for each in [entry, *others]:
            name = self._name(each.token_id, bytes(each.bytes))
            named[f"token_id:{each.token_id}" if name in named else name] = each.logprob
        return dict(sorted(named.items(), key=lambda pair: -pair[1]))

    def _name(self, token_id: int | None, token_bytes: bytes) -> str:
        if self._names_by_id and token_id is not None:
            return f"token_id:{token_id}"
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:  # OpenAI's spelling of a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
