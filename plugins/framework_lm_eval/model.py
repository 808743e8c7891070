"""The model that lm-eval calls."""

import collections
import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import lm_eval.models  # noqa: F401  lm-eval registers its own models only while it knows no others
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
from pydantic import Field
from tqdm import tqdm

from framework import BaseInferEngine, InferError, InferRequest, InvalidRequestError, RequestConfig, load_engine
from framework.backend import StrictModel, as_engine
from framework_lm_eval.generating import config_for, text_of
from framework_lm_eval.greedy import are_greedy
from framework_lm_eval.prompts import Prompts

logger = logging.getLogger("framework.lm_eval")

_PAIRS_AT_ONCE = 1024  # after which lm-eval's cache has them
_SERVER_MARGIN = 6  # other backends score a pair as a prompt, and may keep the last few places for an answer
_OWNER_KEY = "framework-infer model, version 1"  # in lm-eval's cache, whose own keys are hex digests

_Pair = tuple[list[int], list[int]]


class _Settings(StrictModel):
    """Named as for lm-eval's `hf`."""

    max_length: int | None = Field(default=None, ge=2)
    max_gen_toks: int = Field(default=256, ge=1)
    add_bos_token: bool | None = None
    prefix_token_id: int | None = Field(default=None, ge=0)
    enable_thinking: bool | None = None
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    peft: str | None = None
    adapter: str | None = None
    seed: int = 1234


class FrameworkLM(LM):  # type: ignore[misc]
    NAME: ClassVar[str] = "framework-infer"

    def __init__(self, pretrained: Any = None, **given: Any) -> None:
        """`pretrained` is an engine, or what `load_engine` takes. Unless they are `_Settings`, so are the rest."""
        super().__init__()
        self._settings = settings = _Settings(**{key: given.pop(key) for key in _Settings.model_fields if key in given})
        if pretrained is None:
            raise InvalidRequestError("name the model, as in --model_args pretrained=HuggingFaceTB/SmolLM2-360M")
        if settings.peft and settings.adapter:
            raise InvalidRequestError("give at most one of peft and adapter")
        # lm-eval always passes these; engines batch by themselves.
        for name in ("batch_size", "max_batch_size"):
            given.pop(name, None)
        if given.get("device") in (None, "auto"):
            given.pop("device", None)
        self._owns_engine = not isinstance(pretrained, BaseInferEngine)
        if given and not self._owns_engine:
            raise InvalidRequestError(f"the engine is already loaded, so {min(given)} cannot apply")
        engine = as_engine(load_engine(pretrained, **given) if self._owns_engine else pretrained)
        self.engine = engine
        self._cuts: collections.Counter[str] = collections.Counter()
        self._adapter = settings.peft or settings.adapter
        if settings.peft:
            engine.load_adapter(settings.peft, settings.peft)
        thinking = {} if settings.enable_thinking is None else {"enable_thinking": settings.enable_thinking}
        variables = settings.chat_template_args | thinking
        self._prompts = Prompts(engine, settings.add_bos_token, settings.prefix_token_id, variables)
        self.max_length = settings.max_length or engine.info.max_model_len
        if 0 < engine.info.max_model_len < self.max_length:
            raise InvalidRequestError(f"max_length is above the engine's context of {engine.info.max_model_len}")

    @classmethod
    def create_from_arg_obj(cls, arg_dict: Mapping[str, Any], additional_config: Any = None) -> Self:
        return cls(**{**(additional_config or {}), **arg_dict})

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    def close(self) -> None:
        """An engine that was passed in stays the caller's to close."""
        if self._owns_engine:
            self.engine.close()

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        with self._reporting_cuts(len(requests)):
            pairs = [self._fitted(*self._prompts.encode_pair(*request.args)) for request in requests]
        results: dict[int, tuple[float, bool]] = {}
        for index, result in self._score(pairs, disable_tqdm):
            results[index] = result
            self.cache_hook.add_partial("loglikelihood", requests[index].args, result)
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        pairs, owners = [], []
        for number, request in enumerate(requests):
            ids = self._prompts.encode(request.args[0])
            for window in get_rolling_token_windows(ids, self._prompts.prefix, self._window, context_len=1):
                pairs.append(make_disjoint_window(window))
                owners.append(number)
        totals, left = [0.0] * len(requests), collections.Counter(owners)
        for index, (logprob, _) in self._score(pairs, disable_tqdm, needs_greedy=False):
            number = owners[index]
            totals[number] += logprob
            left[number] -= 1
            if not left[number]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[number].args, totals[number])
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        repeats: collections.Counter[str] = collections.Counter()
        configs = []
        for context, settings in (request.args for request in requests):
            config = config_for(settings, self._settings.max_gen_toks, self._prompts)
            if config.temperature != 0 and self._takes_seeds():
                config.seed = (self._settings.seed if config.seed is None else config.seed) + repeats[context]
                repeats[context] += 1
            configs.append(config)
        with self._reporting_cuts(len(requests)):
            prompts = [self._prompt(each.args[0], config) for each, config in zip(requests, configs, strict=True)]
        answers = [""] * len(requests)
        for index, outcome in self.engine.infer_iter(prompts, configs, use_tqdm=not disable_tqdm):
            if isinstance(outcome, InferError):
                raise outcome
            answers[index] = text_of(outcome, self._prompts)
            if configs[index].temperature == 0:
                self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
        return answers

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True) -> str:
        return self._prompts.render(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the results file, which gets a sample as the engine renders it."""
        if isinstance(chat_template, str):
            raise InvalidRequestError("a template is not chosen by name; pass chat_template= in model_args")
        return self.apply_chat_template([{"role": "user", "content": "{content}"}]) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keys its cache of templated prompts by this."""
        return self._prompts.template_digest()

    def get_model_info(self) -> dict[str, Any]:
        cuts = {"truncated_contexts": self._cuts["contexts"], "truncated_tokens": self._cuts["tokens"]}
        return {"engine": self.engine.info.model_dump(mode="json"), **cuts}

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval keys its cache by the request alone, so one model would report another's answers."""
        if (cache := cache_hook.dbdict) is not None:
            if not len(cache):
                cache[_OWNER_KEY] = self._identity()
            elif cache.get(_OWNER_KEY) != self._identity():
                raise InvalidRequestError("use_cache names the cache of another model or settings; name a new one")
        super().set_cache_hook(cache_hook)

    def _identity(self) -> str:
        text = self.engine.model_text
        facts = {
            "engine": self.engine.fingerprint(),
            "defaults": text and {k: v for k, v in text.generation_config.items() if k != "transformers_version"},
            "settings": self._settings.model_dump(),
            "max_length": self.max_length,
            "adapter": self.engine.adapters.get(self._adapter or ""),
        }
        return json.dumps(facts, sort_keys=True, default=str)

    @property
    def _window(self) -> int:
        """The most tokens of a pair, not counting its last."""
        if self.engine.steered:
            return self.max_length
        return min(self.max_length, self.engine.info.max_model_len - _SERVER_MARGIN)

    def _fitted(self, context: list[int], continuation: list[int]) -> _Pair:
        if len(continuation) > self._window:
            raise InvalidRequestError(f"a continuation has {len(continuation)} tokens; at most {self._window} fit")
        room = self._window if self._prompts.text.encoder_decoder else self._window + 1 - len(continuation)
        return self._last(context, room), continuation

    def _score(
        self, pairs: Sequence[_Pair], disable_tqdm: bool, needs_greedy: bool = True
    ) -> Iterator[tuple[int, tuple[float, bool]]]:
        order = sorted(range(len(pairs)), key=lambda index: pairs[index][0])  # so that shared prefixes stay cached
        with tqdm(total=len(pairs), disable=disable_tqdm, desc="Scoring") as bar:
            for first in range(0, len(order), _PAIRS_AT_ONCE):
                indices = order[first : first + _PAIRS_AT_ONCE]
                scores = self.engine.score([(self._request(pairs[at][0]), pairs[at][1]) for at in indices])
                greedy = [False] * len(scores)
                if needs_greedy:
                    greedy = are_greedy(self.engine, [pairs[at] for at in indices], scores, self._request)
                for index, score, is_greedy in zip(indices, scores, greedy, strict=True):
                    yield index, (score.logprob, is_greedy)
                bar.update(len(indices))

    def _prompt(self, context: str, config: RequestConfig) -> InferRequest:
        if not self._prompts.has_tokenizer:
            return self._prompts.as_written(context).model_copy(update={"adapter": self._adapter})
        room = self.max_length - (0 if self._prompts.text.encoder_decoder else config.max_tokens or 0)
        if room < 1:
            raise InvalidRequestError(f"max_gen_toks ({config.max_tokens}) leaves no room in {self.max_length} tokens")
        return self._request(self._last(self._prompts.encode(context) or [self._prompts.prefix], room))

    def _request(self, ids: list[int]) -> InferRequest:
        return InferRequest(prompt_token_ids=ids, adapter=self._adapter)

    def _takes_seeds(self) -> bool:
        able = self.engine.capabilities
        return able.honours("seed") and all(caveat.option != "seed" for caveat in able.caveats)

    def _last(self, ids: list[int], room: int) -> list[int]:
        """As in `hf`, a context that does not fit loses its start, BOS and all."""
        if len(ids) > room:
            self._cuts.update(contexts=1, tokens=len(ids) - room)
        return ids[-room:]

    @contextlib.contextmanager
    def _reporting_cuts(self, requests: int) -> Iterator[None]:
        before = self._cuts.copy()
        yield
        if new := self._cuts - before:
            message = "%d of %d contexts do not fit, so %d tokens are cut from their starts"
            logger.warning(message, new["contexts"], requests, new["tokens"])


register_model(FrameworkLM.NAME)(FrameworkLM)
