"""SGLang's /generate: one choice's output. A stream's events each hold the whole of it so far."""

import time
from dataclasses import dataclass
from typing import Any

from framework.backend import TokenLogprob, TopLogprob
from framework_server.apis.prompts import prompt_token_at
from framework_server.handler import EngineCall
from framework_server.model import ServedModel


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What a prompt asks of its replies, and not of the engine."""

    rid: str
    prompt: list[int] | None  # where it is needed before the engine returns it
    scores_from: int | None
    with_text: bool
    with_prompt: bool
    interval: int


class SGLangOutput:
    def __init__(self, model: ServedModel, call: EngineCall, options: OutputOptions, index: int | None) -> None:
        self._model = model
        self._config = call.config
        self._options = options
        self._index = index
        self._began = time.perf_counter()
        self._prompt = options.prompt
        self._text = ""
        self._token_ids: list[int] | None = []
        self._count = self._sent = 0
        self._own: list[Any] = []
        self._top: list[Any] = []
        self._hidden: list[list[float]] = []
        self._final_fields: dict[str, Any] = {}  # those that only the last chunk has
        self._finish: dict[str, Any] | None = None

    @property
    def ended(self) -> bool:
        return self._finish is not None

    @property
    def is_due(self) -> bool:
        return self.ended or self._count - self._sent >= self._options.interval

    def add(self, reply: Any, choice: Any, text: str) -> None:
        """Takes a whole response or a chunk, and one of its choices."""
        self._text += text
        if choice.token_ids is None or (text and not choice.token_ids and not choice.finish_reason):
            self._token_ids = None  # the engine returns none
        elif self._token_ids is not None:
            self._token_ids += choice.token_ids
        self._count = self._count + 1 if self._token_ids is None else len(self._token_ids)
        if not self._token_ids and reply.usage is not None and self._config.n == 1:
            self._count = reply.usage.completion_tokens
        for entry in choice.logprobs.content if choice.logprobs else ():
            self._own.append(self._triple(entry))
            self._top.append([self._triple(each) for each in entry.top_logprobs])
        self._hidden += choice.hidden_states or ()
        self._note(reply)
        if choice.finish_reason == "length":
            self._finish = {"type": "length", "length": self._count}
        elif choice.finish_reason:
            last = self._token_ids[-1] if self._token_ids else None
            self._finish = {"type": "stop", "matched": last if choice.stop_reason is None else choice.stop_reason}

    def body(self, *, aborted: bool = False) -> dict[str, Any]:
        self._sent = self._count
        if aborted:
            self._finish = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        meta = {
            "id": self._options.rid,
            "finish_reason": self._finish,
            "prompt_tokens": len(self._prompt) if self._prompt else None,
            "completion_tokens": self._count,
            "cached_tokens": 0,
            **self._logprobs(),
            **self._final_fields,
        }
        if self.ended:
            meta |= {"e2e_latency": time.perf_counter() - self._began, "sampling_seed": self._config.seed}
        if self._config.return_hidden_states:
            meta["hidden_states"] = self._hidden
        body = {
            "text": self._text,
            "output_ids": self._token_ids or ([] if not self._count else None),
            "meta_info": meta,
        }
        body |= {"prompt_token_ids": self._prompt} if self._options.with_prompt else {}
        return body if self._index is None else {**body, "index": self._index}

    def _note(self, reply: Any) -> None:
        self._prompt = getattr(reply, "prompt_token_ids", None) or self._prompt
        if (usage := reply.usage) is not None:
            cached = usage.prompt_tokens_details.cached_tokens
            self._final_fields |= {"prompt_tokens": usage.prompt_tokens, "cached_tokens": cached}
        if (version := getattr(reply, "weight_version", None)) is not None:
            self._final_fields["weight_version"] = str(version)
        if inexact := getattr(reply, "inexact", None):
            self._final_fields["inexact"] = inexact
        if reply.prompt_logprobs is not None:
            self._final_fields |= self._input_logprobs([entry for entry in reply.prompt_logprobs if entry is not None])

    def _logprobs(self) -> dict[str, Any]:
        if not self._config.logprobs:
            return {}
        inputs = self._input_logprobs([] if self._config.prompt_logprobs is None else None)
        top = {"output_top_logprobs": self._top} if self._config.top_logprobs else {}
        return {**inputs, "output_token_logprobs": self._own, "output_token_logprobs_length": len(self._own), **top}

    def _input_logprobs(self, entries: list[TokenLogprob] | None) -> dict[str, Any]:
        """`entries` is None while they are still to come."""
        own: list[Any] = []
        top: list[Any] = []
        start = self._options.scores_from
        if entries is not None and start is not None and start < len(self._prompt or ()):
            token_id, token_bytes = prompt_token_at(self._model, self._prompt, start)
            first = [None, token_id, token_bytes.decode(errors="replace") if self._options.with_text else None]
            own = [first, *map(self._triple, entries)]
            top = [None, *([self._triple(each) for each in entry.top_logprobs] for entry in entries)]
        return {"input_token_logprobs": own, **({"input_top_logprobs": top} if self._config.top_logprobs else {})}

    def _triple(self, entry: TopLogprob) -> list[Any]:
        return [entry.logprob, entry.token_id, entry.token if self._options.with_text else None]
