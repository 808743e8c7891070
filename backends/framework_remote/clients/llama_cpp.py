"""llama-server's own /completion, which unlike its OpenAI routes tells every token's id."""

import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from framework import InvalidRequestError, LoadError
from framework.backend import FinishReason, ModelText, Token, unknown_name
from framework_remote import capabilities
from framework_remote.clients.base import ServerClient
from framework_remote.clients.llama_cpp_gaps import MissingTokens
from framework_remote.clients.llama_cpp_scores import Scorer
from framework_remote.endpoint import Endpoint
from framework_remote.failures import missing_logprobs
from framework_remote.model_names import pick_model
from framework_remote.relay.constraints import Constraint
from framework_remote.relay.types import ChildRequest, OutputDelta, finish_reason, scored_token
from framework_remote.server_info import ServerInfo

# Its own order puts temperature last, and its penalties see only the last 64 tokens.
CONTRACT_SAMPLING = {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"], "repeat_last_n": -1}

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "ignore_eos")
_FINISHES: Mapping[str, FinishReason] = {"eos": "stop", "word": "stop", "limit": "length"}
_SEED_LIMIT = 2**32 - 1  # which itself means "random"
_REPLY_FIELDS = ["model", "tokens", "stop", "stop_type", "tokens_predicted", "tokens_evaluated", "timings/cache_n"]
# Its default parser answers 500 to an output that ends inside a character. This one reads nothing.
_NO_PARSER = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}


async def describe(model: str, endpoint: Endpoint, entries: Sequence[Any]) -> ServerInfo:
    entry: Mapping[str, Any] = entries[0] if entries else {"id": model}
    if len(entries) > 1:  # a router
        listed = {each["id"]: each for each in entries}
        if (name := pick_model(model, zip(listed, listed, strict=True))) is None:
            raise LoadError(f"{endpoint.url} has an {unknown_name('model', model, listed)}")
        entry = listed[name]
    props = await endpoint.fetch_if_served(f"{endpoint.root}/props") or {}
    settings = props.get("default_generation_settings") or {}
    return ServerInfo(
        kind="llama.cpp",
        model=entry["id"],
        states_model=bool(entries),
        aliases=frozenset(entry.get("aliases") or ()),
        weights_file=props.get("model_path") if len(entries) == 1 else None,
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


class SlotOptions:
    """The adapter and the prompt cache of the server's slot. An adapter is named as its file is, less the extension."""

    def __init__(self) -> None:
        self._may_reuse = True

    async def fields(self, endpoint: Endpoint, child: ChildRequest) -> dict[str, Any]:
        """The server's cache knows no adapter or salt, so from the first request with either, none may use it."""
        fields: dict[str, Any] = {}
        if (name := child.adapter) is not None:
            ids = await endpoint.cached("adapters", _adapter_ids)
            if name not in ids:
                raise InvalidRequestError(f"{endpoint.url} has an {unknown_name('adapter', name, ids)}")
            fields["lora"] = [{"id": ids[name], "scale": 1.0}]
        self._may_reuse = self._may_reuse and not (fields or child.cache_salt)
        return fields if self._may_reuse else fields | {"cache_prompt": False}


async def _adapter_ids(endpoint: Endpoint) -> dict[str, int]:
    entries = await endpoint.fetch_if_served(f"{endpoint.root}/lora-adapters") or ()
    return {PureWindowsPath(entry["path"]).stem: entry["id"] for entry in entries}  # it splits at either slash


class LlamaCppClient(ServerClient):
    capabilities = capabilities.LLAMA_CPP
    isolates_cache = True

    def __init__(self, server: ServerInfo, text: ModelText) -> None:
        super().__init__(server, text)
        self._slots = SlotOptions()
        self._letter = text.tokenizer.encode("a", add_special_tokens=False)[-1]

    def body(self, child: ChildRequest) -> dict[str, Any]:
        config = child.request.config
        return {
            "model": self.server.model,
            "prompt": child.request.prompt_token_ids,
            "n_predict": child.request.max_tokens,
            **{name: getattr(config, name) for name in _SAME_NAME},
            **CONTRACT_SAMPLING,
            "mirostat": 0,
            "dynatemp_range": 0,
            "repeat_penalty": config.repetition_penalty,
            "logit_bias": list(config.logit_bias.items()),
            "seed": child.seed(_SEED_LIMIT),
            "n_probs": max(config.top_logprobs or 0, 1) if config.logprobs else 0,
            **constraint_fields(child.constraint),
            "return_tokens": True,
            "response_fields": _REPLY_FIELDS,
            # Only a stream shows which tokens it has left without a logprob.
            "stream": child.stream or config.logprobs,
        }

    async def generate(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        url, config = f"{endpoint.root}/completion", child.request.config
        body = {**await endpoint.cached("parser", self._parser_for), **self.full_body(child)}
        body |= await self._slots.fields(endpoint, child)

        def ask(changes: Mapping[str, Any]) -> Awaitable[Any]:
            return endpoint.fetch(
                url, {name: value for name, value in {**body, **changes}.items() if value is not None}
            )

        scorer = Scorer(ask, self.vocabulary, self._letter)
        gaps = MissingTokens(ask, child, self.vocabulary, scorer)
        if child.scores_prompt:
            prompt, count = child.request.prompt_token_ids, config.prompt_logprobs or 0
            positions = range(child.first_scored, len(prompt))
            yield OutputDelta(scored_prompt=[await scorer.score(prompt[:at], prompt[at], count) for at in positions])
        async with contextlib.aclosing(endpoint.replies(url, body, stream=body["stream"])) as replies:
            async for reply in replies:
                shown = [Token(token_id) for token_id in reply["tokens"]]
                if config.logprobs and shown:
                    shown = [_scored(entry, config.top_logprobs or 0) for entry in _entries(reply)]
                yield OutputDelta(
                    tokens=await gaps.fill(shown, reply["tokens_predicted"], reply.get("content", "")),
                    finish=finish_reason(reply.get("stop_type"), _FINISHES),
                    prompt_tokens=reply["tokens_evaluated"],
                    completion_tokens=reply["tokens_predicted"],
                    model=reply.get("model"),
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
