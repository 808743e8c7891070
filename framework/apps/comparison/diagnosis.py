"""Why two answers differ."""

from collections.abc import Iterable
from statistics import fmean

from framework.apps.comparison.margins import least_raw_margin
from framework.apps.comparison.results import Divergence, Verdict
from framework.apps.comparison.runs import Pair
from framework.apps.reporting.traces import shared_length
from framework.contract.requests import CONSTRAINTS, RequestConfig

Finding = tuple[Verdict, str]

_ALWAYS_CHOOSING = ("temperature", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")
_CHOOSING_WHEN_SAMPLED = ("top_k", "top_p", "min_p", "seed")
# With one of these, the token that is written need not be the likeliest, even at temperature 0.
_OVERRULING = (*CONSTRAINTS, "thinking_token_budget", "logits_processors", "num_beams", "best_of")
_STEERING = (*_OVERRULING, "length_penalty", "split_reasoning")
_ENDING = ("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos")
_WRITING = ("include_stop_str_in_output", "skip_special_tokens")
# Rounding seldom comes near its worst, so a fault that is small but everywhere shows in the mean.
_MEAN_SHARE, _TOKENS_FOR_A_MEAN = 0.25, 16
_EXCERPT = 32


def diagnose(pair: Pair, divergence: Divergence | None, tolerance: float) -> Finding:
    differences = pair.differences()
    excess = _beyond_rounding(differences, tolerance)
    if not (pair.same_prompt and pair.same_vocabulary):
        verdict, mismatch = _prompt_mismatch(pair)
        if excess:
            return "fault", f"Given the same ids, {excess}. Also, {mismatch}."
        agreement = f" Given the same ids, logprobs agree within {max(differences):.2g}." if differences else ""
        return verdict, f"{mismatch[0].upper()}{mismatch[1:]}.{agreement}"
    if excess:
        unseen = "" if pair.a.prompt_ids and pair.b.prompt_ids else " A server's hidden template could also do this."
        return "fault", f"Given the same tokens, {excess}.{unseen}"
    if divergence is not None and None not in (divergence.token_a, divergence.token_b):
        finding = _different_choice(pair, divergence, tolerance)
        if finding[0] == "fault" and (name := _overruling_option(pair)):
            return "unknown", (
                f"The answers part at token {divergence.position}, where {name} has a say. Their raw logprobs agree, "
                "so the engines may apply it differently."
            )
        return finding
    if divergence is not None or _endings(pair)[0] != _endings(pair)[1]:
        return _different_ending(pair)
    if not any(differences):
        return "identical", "The same tokens and logprobs." if differences else "The same text; no logprobs to compare."
    return "rounding", f"The same tokens; logprobs agree within {max(differences):.2g}."


def _overruling_option(pair: Pair) -> str | None:
    unset = RequestConfig()
    return next((name for name in _OVERRULING if getattr(pair.a.side.config, name) != getattr(unset, name)), None)


def _endings(pair: Pair) -> list[tuple[str, str | None]]:
    return [(run.response.text, run.response.choices[0].finish_reason) for run in pair.runs]


def _beyond_rounding(differences: list[float], tolerance: float) -> str | None:
    if differences and max(differences) > tolerance:
        return f"logprobs differ by up to {max(differences):.3g}, more than rounding's {tolerance:g}"
    if len(differences) >= _TOKENS_FOR_A_MEAN and fmean(differences) > _MEAN_SHARE * tolerance:
        return (
            f"logprobs differ by {fmean(differences):.3g} on average, more than rounding's {_MEAN_SHARE * tolerance:g}"
        )
    return None


def _prompt_mismatch(pair: Pair) -> Finding:
    first, second = (run.side.decode(run.prompt_ids) if run.prompt_ids else None for run in pair.runs)
    if first is None or second is None:
        counts = [len(run.prompt_ids) or run.response.usage.prompt_tokens for run in pair.runs]
        return (
            "template",
            f"the prompts differ ({counts[0]} tokens on A, {counts[1]} on B), by template or by tokenizer",
        )
    if pair.same_prompt:
        return "tokenizer", "the engines read the same ids as different text"
    if first == second:
        at = shared_length(pair.a.prompt_ids, pair.b.prompt_ids)
        one, other = ([(id_, run.side.decode([id_])) for id_ in run.prompt_ids[at : at + 3]] for run in pair.runs)
        return "tokenizer", f"the same text has other ids from prompt token {at}: A has {one} and B has {other}"
    if not pair.same_vocabulary:
        return "tokenizer", f"the vocabularies differ, and the prompts too, {_where_texts_part(first, second)}"
    if not pair.templated or _differ_by_a_leading_token(pair):
        return "tokenizer", f"the tokenizers add or change something {_where_texts_part(first, second)}"
    return "template", f"the rendered prompts differ {_where_texts_part(first, second)}"


def _differ_by_a_leading_token(pair: Pair) -> bool:
    """That is a BOS which only one tokenizer adds."""
    shorter, longer = sorted((pair.a.prompt_ids, pair.b.prompt_ids), key=len)
    return longer[1:] == shorter


def _where_texts_part(first: str, second: str) -> str:
    at = shared_length(first, second)
    return f"at character {at}: A has {first[at : at + _EXCERPT]!r} and B has {second[at : at + _EXCERPT]!r}"


def _differing_options(pair: Pair, names: Iterable[str]) -> str:
    return "; ".join(
        f"{name} is {pair.a.option(name)!r:.60} on A and {pair.b.option(name)!r:.60} on B"
        for name in names
        if pair.a.option(name) != pair.b.option(name)
    )


def _by_options_or_chance(pair: Pair) -> Finding | None:
    sampled = any(run.option("temperature") for run in pair.runs)
    names = (*_ALWAYS_CHOOSING, *_STEERING, *(_CHOOSING_WHEN_SAMPLED if sampled else ()))
    if options := _differing_options(pair, names):
        return "options", f"The options differ: {options}."
    if pair.a.option("extra_body") != pair.b.option("extra_body"):
        return "options", "The options differ in extra_body."
    if inexact := sorted({name for run in pair.runs for name in run.response.inexact} & {*names} - {"seed"}):
        return "options", f"An engine only comes near the meaning of {', '.join(inexact)}."
    if sampled:
        return "sampling", "The samples differ, as they may between engines. Temperature 0 tells more."
    return None


def _different_choice(pair: Pair, divergence: Divergence, tolerance: float) -> Finding:
    if finding := _by_options_or_chance(pair):
        return finding
    at, margins = divergence.position, (divergence.margin_a, divergence.margin_b)
    # It keeps a stop token from being chosen, so it shows only where the other answer ends.
    if at + 1 in (len(pair.a.steps), len(pair.b.steps)) and (finding := _by_ending_options(pair, ("min_tokens",))):
        return finding
    for name, value in zip("AB", margins, strict=True):
        if value is not None and value < -min(tolerance, 0.01):
            return _by_ending_options(pair, ()) or (
                "fault",
                (
                    f"At token {at}, {name} chose a token that its own logprobs put {-value:.3g} below the other's. "
                    "It applies a penalty, bias or temperature that was not asked for, or drops one that was."
                ),
            )
    if margins[0] is None or margins[1] is None:
        if (
            not _split_differently(pair, at)
            and max(least_raw_margin(pair.a, pair.b, at), least_raw_margin(pair.b, pair.a, at)) > 2 * tolerance
        ):
            return "fault", f"At token {at}, one engine's choice is not even among the other's candidates."
        return "unknown", f"The answers part at token {at}, and the engines do not tell how close the call was."
    # Each of the two tokens may be off by the tolerance.
    if margins[0] + margins[1] > 2 * tolerance * max(1, pair.a.option("repetition_penalty")):
        return "fault", f"At token {at}, each engine clearly prefers its own token, though their raw logprobs agree."
    return "rounding", f"A near tie at token {at}; logprobs agree within {max(pair.differences(), default=0):.2g}."


def _split_differently(pair: Pair, position: int) -> bool:
    """Whether a server with no ids may have listed the same bytes as other tokens."""
    one, other = (run.steps[position].key for run in pair.runs)
    return isinstance(one, bytes) and isinstance(other, bytes) and (one.startswith(other) or other.startswith(one))


def _by_ending_options(pair: Pair, names: tuple[str, ...]) -> Finding | None:
    if options := _differing_options(pair, names):
        return "options", f"The options differ: {options}."
    if inexact := sorted({name for run in pair.runs for name in run.response.inexact} & {*_ENDING}):
        return "options", f"An engine only comes near the meaning of {', '.join(inexact)}."
    return None


def _different_ending(pair: Pair) -> Finding:
    """As far as their tokens are known, the answers agree."""
    (first, first_reason), (second, second_reason) = _endings(pair)
    if finding := _by_ending_options(pair, (*_ENDING, *_WRITING, *_STEERING)):
        return finding
    how = f"A ended with {first_reason!r} and B with {second_reason!r}"
    if first != second:
        how = f"the texts differ {_where_texts_part(first, second)}"
    if pair.has_ids:
        return "fault", f"The same {pair.shared} tokens, but {how}. Their EOS ids, stops or decoding differ."
    return _by_options_or_chance(pair) or (
        "unknown",
        f"{how[0].upper()}{how[1:]}, and there are no logprobs to say why.",
    )
