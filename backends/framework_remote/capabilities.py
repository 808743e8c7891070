"""What each server does with the contract's options. `framework-infer backends` and the docs are made from this."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import TYPE_CHECKING

from framework import Capabilities

if TYPE_CHECKING:
    from framework import RequestConfig

# The steps between a model's logits and its sample that each kind of logprobs comes after.
_STEPS: Mapping[str, Set[str]] = {
    "raw": set(),
    "tempered": {"temperature"},
    "processed": {"penalties", "temperature", "cuts"},
}
_GBNF_ROOT = re.compile(r"\broot[ \t]*::=")


def _samples(config: RequestConfig) -> bool:
    return config.temperature != 0


def _cuts_by_mass(config: RequestConfig) -> bool:
    return _samples(config) and config.top_p not in (None, 1)


def _penalises(config: RequestConfig) -> bool:
    return bool(config.presence_penalty or config.frequency_penalty or config.repetition_penalty not in (None, 1))


def _is_constrained(config: RequestConfig) -> bool:
    return any(each is not None for each in (config.json_schema, config.regex, config.choices, config.grammar))


def _steps_in_use(config: RequestConfig) -> set[str]:
    used = {
        "penalties": _penalises(config) or config.logit_bias or config.min_tokens or _is_constrained(config),
        "temperature": config.temperature not in (0, 1),
        "cuts": _cuts_by_mass(config) or (_samples(config) and (config.top_k or config.min_p)),
    }
    return {step for step, in_use in used.items() if in_use}


def _logprobs_differ(steps: Set[str]) -> Callable[[RequestConfig], bool]:
    """For a server whose logprobs come after `steps`: whether that makes them other than the config asks."""
    return lambda config: config.logprobs and bool((steps ^ _STEPS[config.logprobs_mode]) & _steps_in_use(config))


def _names(text: str) -> frozenset[str]:
    """Every server can have `n`, since each choice is a request of its own."""
    return frozenset(text.split()) | {"temperature", "top_p", "n", "extra_body"}


def _bans_ignored_eos(capabilities: Capabilities) -> Capabilities:
    return capabilities.inexact_when(
        "min_tokens",
        lambda config: config.min_tokens and config.ignore_eos and config.stop_token_ids,
        "with ignore_eos and stop_token_ids, it also bans EOS",
    )


def _only_gbnf(capabilities: Capabilities) -> Capabilities:
    return capabilities.refused_when(
        "grammar", lambda config: config.grammar and not _GBNF_ROOT.search(config.grammar), "it takes GBNF, not Lark"
    )


def answering_in_text(capabilities: Capabilities) -> Capabilities:
    why = "the server answers in text, with no ids"
    return (
        without(capabilities, "num_beams", "best_of", "prompt_logprobs", "thinking_token_budget")
        .refused_when("stop_token_ids", lambda config: config.stop_token_ids, why)
        .refused_when("skip_special_tokens", lambda config: not config.skip_special_tokens, why)
    )


def without(capabilities: Capabilities, *options: str) -> Capabilities:
    return Capabilities(
        exact=capabilities.exact - set(options),
        inexact={name: reason for name, reason in capabilities.inexact.items() if name not in options},
        caveats=tuple(caveat for caveat in capabilities.caveats if caveat.option not in options),
    )


def with_images(capabilities: Capabilities) -> Capabilities:
    return replace(capabilities, exact=capabilities.exact | {"images"})


_PENALTIES = ("presence_penalty", "frequency_penalty")
_COUNTS_THE_PROMPT = dict.fromkeys(_PENALTIES, "the prompt's tokens count too")
_UNPROMISED = {
    "seed": "the server does not promise that a seed repeats an answer",
    "logprobs": "the server does not say whether they are raw",
}

# With ids, tools are templated and read here, and a forced call is a JSON schema.
_CALLS = "json_schema tools tool_choice"
_ON_IDS = f"{_CALLS} prompt_logprobs thinking_token_budget num_beams best_of adapter"

OPENAI = answering_in_text(
    Capabilities(
        exact=_names(f"presence_penalty frequency_penalty logit_bias top_logprobs images {_CALLS}"), inexact=_UNPROMISED
    )
)
RESPONSES = without(OPENAI, *_PENALTIES, "logit_bias")
_MESSAGES = answering_in_text(Capabilities(exact=_names(f"top_k images {_CALLS}")))
ANTHROPIC = (
    replace(_MESSAGES, inexact={"thinking_token_budget": "the model takes it as a target"})
    .refused_when("temperature", lambda config: (config.temperature or 0) > 1, "it goes up to 1")
    .refused_when(
        "thinking_token_budget", lambda config: 0 < (config.thinking_token_budget or 0) < 1024, "it starts at 1,024"
    )
)
OLLAMA = answering_in_text(
    Capabilities(exact=_names("top_logprobs images json_schema tools"), inexact=_UNPROMISED | _COUNTS_THE_PROMPT)
)
LMDEPLOY = without(OPENAI, *_PENALTIES, "logit_bias")

LLAMA_CPP = _only_gbnf(
    Capabilities(
        exact=_names(f"top_k min_p repetition_penalty logit_bias seed logprobs top_logprobs choices grammar {_ON_IDS}"),
        inexact={**_COUNTS_THE_PROMPT, "ignore_eos": "EOS is banned, rather than written as an ordinary token"},
    )
)
LLAMA_CPP_TEXT = answering_in_text(
    Capabilities(
        exact=LLAMA_CPP.exact - {"logprobs", "tool_choice"} | {"images"},
        inexact={
            **LLAMA_CPP.inexact,
            "logprobs": "with no tokenizer, tokens that end inside a character have none",
            "tool_choice": "with no tokenizer, the model may write any text before its call",
        },
        caveats=LLAMA_CPP.caveats,
    )
)

VLLM = _bans_ignored_eos(
    Capabilities(
        exact=_names(
            "min_tokens top_k min_p repetition_penalty presence_penalty frequency_penalty logit_bias seed ignore_eos "
            f"logprobs top_logprobs regex choices grammar {_ON_IDS}"
        )
    )
    .refused_when("temperature", lambda config: (config.temperature or 0) > 2, "it goes up to 2")
    .inexact_when("temperature", lambda config: 0 < (config.temperature or 0) < 0.01, "below 0.01 it is rounded")
    .inexact_when("min_p", lambda config: config.min_p and _cuts_by_mass(config), "with top_p, min_p is applied first")
    .inexact_when(
        "logit_bias",
        lambda config: any(abs(bias) > 100 for bias in config.logit_bias.values()),
        "it is clamped to 100 either way",
    )
    .inexact_when("logprobs", lambda config: config.logprobs and _is_constrained(config), "they follow a constraint")
)
VLLM_TEXT = with_images(answering_in_text(without(VLLM, "min_tokens")))

# This project's own server refuses, or flags in its reply, whatever the engine behind it cannot do.
OWN = Capabilities(exact=VLLM.exact | {"logprobs_mode", "return_sampling_mask"})
OWN_TEXT = answering_in_text(without(OWN, "min_tokens", "logprobs_mode", "return_sampling_mask"))
OWN_TEXT = replace(OWN_TEXT, exact=OWN_TEXT.exact | {"images", "thinking_token_budget"})
OWN_RESPONSES = replace(RESPONSES, exact=RESPONSES.exact | {"seed", "logprobs"}, inexact={})
OWN_MESSAGES = replace(_MESSAGES, exact=_MESSAGES.exact | {"seed", "thinking_token_budget"})


def vllm_capabilities(*, processed_logprobs: bool = False, lacking: Iterable[str] = ()) -> Capabilities:
    """vLLM's, less the options in `lacking`. `processed_logprobs` is for an engine with that `logprobs_mode`."""
    capabilities = without(VLLM, *lacking)
    if not processed_logprobs:
        return capabilities
    caveats = tuple(caveat for caveat in capabilities.caveats if caveat.option != "logprobs")
    return replace(capabilities, exact=capabilities.exact | {"logprobs_mode"}, caveats=caveats).refused_when(
        "logprobs", _logprobs_differ(_STEPS["processed"]), "this engine was loaded to give processed ones"
    )


_SGLANG = _bans_ignored_eos(
    Capabilities(
        exact=_names(
            "min_tokens top_k min_p presence_penalty frequency_penalty logit_bias seed ignore_eos "
            f"logprobs top_logprobs logprobs_mode images regex choices grammar {_ON_IDS}"
        ),
        inexact={"repetition_penalty": "only the output's tokens count"},
    )
    .refused_when("repetition_penalty", lambda config: (config.repetition_penalty or 1) > 2, "it goes up to 2")
    .inexact_when("top_p", lambda config: config.top_k and _cuts_by_mass(config), "with top_k, it is judged uncut")
    .inexact_when(
        "logprobs",
        _logprobs_differ({"penalties", "temperature"}),
        "they come after a constraint, bias, penalties and temperature, and before the cuts",
    )
)
SGLANG = _SGLANG.refused_when(
    "seed",
    lambda config: config.seed is not None and _samples(config),
    "sampling needs a server started with --enable-deterministic-inference",
)
SGLANG_DETERMINISTIC = _SGLANG
SGLANG_0_DETERMINISTIC = _SGLANG.refused_when(
    "min_p", lambda config: config.min_p and _samples(config), "before 1.0, it fails deterministic inference"
)

TGI = (
    Capabilities(
        exact=_names(
            f"top_k repetition_penalty seed logprobs top_logprobs logprobs_mode prompt_logprobs regex choices {_CALLS}"
        ),
        inexact={"frequency_penalty": "it scales a logit by the token's share of the prompt and output"},
    )
    .inexact_when(
        "logprobs",
        _logprobs_differ(_STEPS["processed"]),
        "they come after a constraint, penalties, temperature and cuts",
    )
    .refused_when("prompt_logprobs", lambda config: config.prompt_logprobs, "it has no candidates, so only 0 works")
)
