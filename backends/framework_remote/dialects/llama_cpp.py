"""llama-server's own /completion, which unlike its OpenAI routes tells every token's id."""

import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from framework import InvalidRequestError, LoadError
from framework.backend import FinishReason, ModelText, Token, unknown_name
from framework_remote import capabilities
from framework_remote.constraints import Constraint
from framework_remote.dialect import Call, Dialect, Piece, finish_reason, scored_token
from framework_remote.dialects.llama_cpp_gaps import Gaps
from framework_remote.dialects.llama_cpp_scores import Scorer
from framework_remote.endpoint import Endpoint
from framework_remote.failures import missing_logprobs
from framework_remote.servers import Server, names_match

# Its own order puts temperature last, and its penalties see only the last 64 tokens.
CONTRACT_SAMPLING = {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"], "repeat_last_n": -1}

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "ignore_eos")
_FINISHES: Mapping[str, FinishReason] = {"eos": "stop", "word": "stop", "limit": "length"}
_SEED_LIMIT = 2**32 - 1  # which itself means "random"
_REPLY_FIELDS = ["tokens", "stop", "stop_type", "tokens_predicted", "tokens_evaluated", "timings/cache_n"]
# Its default parser answers 500 to an output that ends inside a character. This one reads nothing.
_NO_PARSER = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}


async def describe(model: str, endpoint: Endpoint, entries: Sequence[Any]) -> Server:
    entry: Mapping[str, Any] = entries[0] if entries else {"id": model}
    if len(entries) > 1:  # a router
        named = [each for each in entries if each["id"] == model]
        if not (matches := named or [each for each in entries if names_match(model, each["id"])]):
            raise LoadError(f"{endpoint.url} has an {unknown_name('model', model, [each['id'] for each in entries])}")
        entry = matches[0]
    props = await endpoint.fetch_if_served(f"{endpoint.root}/props") or {}
    settings = props.get("default_generation_settings") or {}
    return Server(
        kind="llama.cpp",
        model=entry["id"],
        context=(entry.get("meta") or {}).get("n_ctx") or settings.get("n_ctx") or 0,
        template_takes_tools=(props.get("chat_template_caps") or {}).get("supports_tools", True),
        version=props.get("build_info", "unknown"),
    )


def constraint_fields(constraint: Constraint | None) -> dict[str, Any]:
    if constraint is not None and constraint.kind == "choices":
        return {"grammar": "root ::= " + " | ".join(map(_gbnf_literal, constraint.value))}
    return {constraint.kind: constraint.value} if constraint else {}


def _gbnf_literal(text: str) -> str:
    return '"' + "".join(each if each.isalnum() else f"\\U{ord(each):08X}" for each in text) + '"'


class AdapterChoice:
    """An adapter is named as its file is, less the extension."""

    def __init__(self) -> None:
        self._has_chosen = False

    async def fields(self, endpoint: Endpoint, name: str | None) -> dict[str, Any]:
        """The server reuses a prompt that it cached under another adapter, so from the first one on it may not."""
        if name is None:
            return {"cache_prompt": False} if self._has_chosen else {}
        ids = await endpoint.fact("adapters", _adapter_ids)
        if name not in ids:
            raise InvalidRequestError(f"{endpoint.url} has an {unknown_name('adapter', name, ids)}")
        self._has_chosen = True
        return {"lora": [{"id": ids[name], "scale": 1.0}], "cache_prompt": False}


async def _adapter_ids(endpoint: Endpoint) -> dict[str, int]:
    entries = await endpoint.fetch_if_served(f"{endpoint.root}/lora-adapters") or ()
    return {PureWindowsPath(entry["path"]).stem: entry["id"] for entry in entries}  # it splits at either slash


class LlamaCppDialect(Dialect):
    capabilities = capabilities.LLAMA_CPP

    def __init__(self, server: Server, text: ModelText) -> None:
        super().__init__(server, text)
        self._adapters = AdapterChoice()
        self._letter = text.tokenizer.encode("a", add_special_tokens=False)[-1]

    def body(self, call: Call) -> dict[str, Any]:
        config = call.request.config
        return {
            "model": self.server.model,
            "prompt": call.request.prompt_token_ids,
            "n_predict": call.request.max_tokens,
            **{name: getattr(config, name) for name in _SAME_NAME},
            **CONTRACT_SAMPLING,
            "mirostat": 0,
            "dynatemp_range": 0,
            "repeat_penalty": config.repetition_penalty,
            "logit_bias": list(config.logit_bias.items()),
            "seed": call.seed(_SEED_LIMIT),
            "n_probs": max(config.top_logprobs or 0, 1) if config.logprobs else 0,
            **constraint_fields(call.constraint),
            "return_tokens": True,
            "response_fields": _REPLY_FIELDS,
            # Only a stream shows which tokens it has left without a logprob.
            "stream": call.stream or config.logprobs,
        }

    async def pieces(self, endpoint: Endpoint, call: Call) -> AsyncGenerator[Piece]:
        url, config = f"{endpoint.root}/completion", call.request.config
        body = {**await endpoint.fact("parser", self._parser_for), **self.full_body(call)}
        body |= await self._adapters.fields(endpoint, call.adapter)

        def ask(changes: Mapping[str, Any]) -> Awaitable[Any]:
            return endpoint.fetch(
                url, {name: value for name, value in {**body, **changes}.items() if value is not None}
            )

        scorer = Scorer(ask, self.vocabulary, self._letter)
        gaps = Gaps(ask, call, self.vocabulary, scorer)
        if call.scores_prompt:
            prompt, count = call.request.prompt_token_ids, config.prompt_logprobs or 0
            positions = range(call.first_scored, len(prompt))
            yield Piece(scored_prompt=[await scorer.score(prompt[:at], prompt[at], count) for at in positions])
        async with contextlib.aclosing(endpoint.replies(url, body, stream=body["stream"])) as replies:
            async for reply in replies:
                shown = [Token(token_id) for token_id in reply["tokens"]]
                if config.logprobs and shown:
                    shown = [_scored(entry, config.top_logprobs or 0) for entry in _entries(reply)]
                yield Piece(
                    tokens=await gaps.fill(shown, reply["tokens_predicted"], reply.get("content", "")),
                    finish=finish_reason(reply.get("stop_type"), _FINISHES),
                    prompt_tokens=reply["tokens_evaluated"],
                    completion_tokens=reply["tokens_predicted"],
                    cached_tokens=reply.get("timings/cache_n"),
                )

    async def shares_tokenizer(self, endpoint: Endpoint, sample: str, token_ids: list[int]) -> bool:
        body = {"model": self.server.model, "tokens": token_ids}
        return self.reads_alike((await endpoint.fetch(f"{endpoint.root}/detokenize", body))["content"], token_ids)

    async def _parser_for(self, endpoint: Endpoint) -> Mapping[str, str]:
        """The parser's format is the server's private one, so each build is asked whether it takes it."""
        probe = {"model": self.server.model, "prompt": "a", "n_predict": 1, **_NO_PARSER}
        try:
            await endpoint.fetch(f"{endpoint.root}/completion", probe)
        except InvalidRequestError:
            return {}
        return _NO_PARSER


def _entries(reply: Mapping[str, Any]) -> Sequence[Any]:
    if not reply.get("completion_probabilities"):
        raise missing_logprobs()
    return list(reply["completion_probabilities"])


def _scored(entry: Mapping[str, Any], count: int) -> Token:
    top = ((each["id"], each["logprob"]) for each in entry["top_logprobs"])
    return scored_token(entry["id"], entry["logprob"], top, count)
