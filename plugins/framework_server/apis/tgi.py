"""TGI's /generate, /generate_stream and /."""

import codecs
import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from framework import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
    InferRequest,
    InvalidRequestError,
    RequestConfig,
    UnsupportedError,
)
from framework.backend import NEUTRAL_VALUES, TokenLogprob
from framework.bodies import Fields, read_cache_salt, read_tgi_grammar
from framework_server.apis.logprob_modes import after_everything
from framework_server.apis.prompts import prompt_token_at
from framework_server.handler import EngineCall, Handler, RequestContext
from framework_server.model import ServedModel

# Unset, these are neutral, whatever the checkpoint says.
_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty")
_NOT_OFFERED = ("min_p", "presence_penalty")
_RENAMED = {"max_new_tokens": "max_tokens", "top_n_tokens": "top_logprobs", "best_of": "n", "stop": "stop"}
_Positive = Annotated[int, Field(ge=1)]
_Seed = Annotated[int, Field(ge=0)]


class TGIHandler(Handler):
    ends_with_done = False

    def __init__(self, fields: Fields, context: RequestContext, route: str) -> None:
        self._model = model = context.model
        self._as_list = route == "/"
        streams = fields.get("stream", bool, False) if route == "/" else route == "/generate_stream"
        fields.refuse_unless({"stream": (streams,)})
        text, parameters = fields.require("inputs", str), fields.inner("parameters")
        salt = read_cache_salt(parameters) | read_cache_salt(fields)
        fields.finish()

        self._prefix = text if parameters.get("return_full_text", bool) else ""
        scores = parameters.get("decoder_input_details", bool)
        self._details = parameters.get("details", bool) or scores
        adapter = model.adapter_for(None, parameters.get("adapter_id", str))
        request = InferRequest(prompt=text, adapter=adapter, **salt)
        if (kept := parameters.get("truncate", _Positive)) is not None:
            request = InferRequest(prompt_token_ids=model.tokenize(request)[-kept:], adapter=adapter, **salt)
        config = _read_config(parameters, stream=streams, prompt_logprobs=0 if scores else None)
        if streams and (scores or config.n > 1):
            raise UnsupportedError("decoder_input_details and best_of cannot be streamed")
        scored = after_everything(config.model_copy(update={"logprobs": True}))
        is_able = not model.declines("logprobs") and (
            scored.logprobs_mode == "raw" or not model.declines("logprobs_mode")
        )
        # A token's logprob may be null, so an engine that cannot give TGI's kind can still return its tokens.
        if config.n > 1 or config.top_logprobs or (is_able and (self._details or (streams and model.vocabulary))):
            config = scored
        self.calls = [EngineCall(request, model.config_for(request, config))]
        self._seed = self.calls[0].config.seed if config.temperature else None
        self._streamed = _Tokens(model)
        self._text = ""

    def response_body(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        (response,) = filter(None, responses)
        best, *others = sorted(response.choices, key=_mean_logprob, reverse=True)
        body: dict[str, Any] = {"generated_text": self._prefix + best.message.content}
        if self._details:
            prefill = self._prefill(response)
            body["details"] = self._sequence(best, prefill)
            if others:
                body["details"]["best_of_sequences"] = [
                    {"generated_text": self._prefix + each.message.content, **self._sequence(each, prefill)}
                    for each in others
                ]
        body |= {"inexact": response.inexact} if response.inexact else {}
        return [body] if self._as_list else body

    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        for chunk in chunks:
            for choice in chunk.choices:
                self._text += choice.delta.content or ""
                events = [
                    {"index": self._streamed.count, "token": token, **top, "generated_text": None, "details": None}
                    for token, top in self._streamed.read(choice, with_top=bool(self.calls[0].config.top_logprobs))
                ]
                if choice.finish_reason:
                    if not events:
                        raise UnsupportedError("this engine ended the answer with no token, which TGI's stream needs")
                    events[-1] |= {"generated_text": self._prefix + self._text, "details": self._ending(chunk, choice)}
                yield from events

    def _ending(self, chunk: ChatCompletionStreamResponse, choice: Any) -> dict[str, Any] | None:
        if not self._details:
            return None
        counts = {"generated_tokens": self._streamed.count, "input_length": chunk.usage and chunk.usage.prompt_tokens}
        return {"finish_reason": _finish_reason(choice), **counts, "seed": self._seed}

    def _sequence(self, choice: Any, prefill: list[dict[str, Any]]) -> dict[str, Any]:
        with_top = bool(self.calls[0].config.top_logprobs)
        pairs = list(_Tokens(self._model).read(choice, with_top=with_top))
        return {
            "finish_reason": _finish_reason(choice),
            "generated_tokens": len(pairs),
            "seed": self._seed,
            "prefill": prefill,
            "tokens": [token for token, _ in pairs],
            **({"top_tokens": [top["top_tokens"] for _, top in pairs]} if with_top else {}),
        }

    def _prefill(self, response: ChatCompletionResponse) -> list[dict[str, Any]]:
        if self.calls[0].config.prompt_logprobs is None:
            return []
        token_id, token_bytes = prompt_token_at(self._model, response.prompt_token_ids, 0)
        entries = filter(None, response.prompt_logprobs or ())
        return [
            {"id": token_id, "text": token_bytes.decode(errors="replace"), "logprob": None},
            *({"id": entry.token_id, "text": entry.token, "logprob": entry.logprob} for entry in entries),
        ]


def _read_config(parameters: Fields, **more: Any) -> RequestConfig:
    given = parameters.pick(_SAMPLING)
    fields = {name: NEUTRAL_VALUES[name] for name in (*_SAMPLING, *_NOT_OFFERED)} | given
    fields |= {_RENAMED[name]: value for name, value in parameters.pick(_RENAMED).items()}
    if "grammar" in parameters:
        fields.update([read_tgi_grammar(parameters.inner("grammar"))])
    config = RequestConfig(**fields, seed=parameters.get("seed", _Seed), include_stop_str_in_output=True, **more)
    # Naming a temperature or a cut turns sampling on.
    samples = config.temperature != 1 or (config.top_k or 0) > 0 or config.top_p != 1
    if not (parameters.get("do_sample", bool) or samples):
        config.temperature = 0
    if config.n > 1 and not config.temperature:
        raise InvalidRequestError("best_of needs sampling; set do_sample")
    parameters.allow("grammar")
    parameters.refuse_unless({"typical_p": (1,), "watermark": (False,)})
    parameters.finish()
    return config


def _mean_logprob(choice: Any) -> float:
    entries = choice.logprobs.content if choice.logprobs else ()
    return statistics.fmean(entry.logprob for entry in entries) if entries else 0.0


def _finish_reason(choice: Any) -> str:
    if choice.finish_reason == "length":
        return "length"
    return "stop_sequence" if isinstance(choice.stop_reason, str) else "eos_token"


class _Tokens:
    """One choice's tokens. A character that spans several counts for the one that completes it."""

    def __init__(self, model: ServedModel) -> None:
        self.count = 0
        self._special = model.vocabulary.special_ids if model.vocabulary else frozenset()
        self._vocabulary = model.vocabulary
        self._before: list[int] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read(self, choice: Any, *, with_top: bool) -> Iterable[tuple[dict[str, Any], dict[str, Any]]]:
        """Each token, and its `top_tokens` field."""
        text = (choice.delta if hasattr(choice, "delta") else choice.message).content or ""
        if choice.token_ids is None or (text and not choice.token_ids):
            raise UnsupportedError("TGI's details and streams need token ids, and the engine behind returns none")
        entries: Sequence[TokenLogprob | None] = [None] * len(choice.token_ids)
        entries = choice.logprobs.content if choice.logprobs else entries
        for at, (token_id, entry) in enumerate(zip(choice.token_ids, entries, strict=True), 1):
            self.count += 1
            is_last = at == len(entries)
            if entry is not None:
                token_bytes: bytes | None = bytes(entry.bytes)
            else:
                token_bytes = self._vocabulary.piece(token_id, self._before) if self._vocabulary else None
            if token_bytes is not None:
                own = self._decoder.decode(token_bytes, final=is_last and choice.finish_reason is not None)
            else:
                own = text if is_last else ""
            self._before = [*self._before[-3:], token_id]
            top = [self._token(each.token_id, each.token, each.logprob) for each in entry.top_logprobs] if entry else []
            yield self._token(token_id, own, entry.logprob if entry else None), {"top_tokens": top} if with_top else {}

    def _token(self, token_id: int | None, text: str, logprob: float | None) -> dict[str, Any]:
        return {"id": token_id, "text": text, "logprob": logprob, "special": token_id in self._special}
