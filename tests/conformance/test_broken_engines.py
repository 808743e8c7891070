"""Engines that declare everything and get one thing wrong. The kit must name it."""

import collections
import dataclasses
import itertools
import threading

import numpy as np
import pytest
import torch
from toy import HostedEngine, SteeredEngine, SteeredModel, ToyEngine, ToyModel, with_logits, with_rules

from framework import Capabilities, InferRequest, InvalidRequestError, Pooled, RequestConfig, UnsupportedError
from framework.apps.conformance.checks import cancelling
from framework.backend import Token
from framework.sampling import sample
from framework.testing import check_engine, list_checks


def sampling(change):
    return lambda: ToyEngine(with_rules(change))


def ignoring(**neutral):
    return sampling(lambda rules: neutral)


def model(kind):
    return lambda: ToyEngine(kind())


def tampering(request=None, config=None, response=None, chunks=None, base=ToyEngine):
    """An engine that edits what goes in, or what comes out."""

    class Tampering(base):
        def infer(self, infer_requests, request_config=None, **keywords):
            def edited(given):
                return RequestConfig(**dict(given) | (config(given) if config else {}))

            configs = list(map(edited, request_config)) if isinstance(request_config, list) else edited(request_config)
            requests = [request(self, each) if request and each else each for each in infer_requests]
            results = super().infer(requests, configs, **keywords)
            for result in results:
                if response and hasattr(result, "choices"):
                    response(result)
            return [chunks(list(each)) if chunks and hasattr(each, "close") else each for each in results]

    return Tampering


def dropping(**defaults):
    return tampering(config=lambda config: defaults)


def setting(path, value):
    """Sets an attribute of each response, such as "choices.0.finish_reason", to `value(its old value)`."""

    def edit(target):
        *parents, name = path.split(".")
        for parent in parents:
            target = target[int(parent)] if parent.isdigit() else getattr(target, parent)
            if target is None:
                return
        setattr(target, name, value(getattr(target, name)))

    return tampering(response=edit)


def only_last_message(engine, request):
    return InferRequest(request.messages[-1:]) if request.messages else request


def truncated(engine, request):
    return InferRequest(prompt=request.prompt[-400:]) if request.prompt else request


def with_bos(engine, request):
    return InferRequest(prompt_token_ids=[0, *request.prompt_token_ids]) if request.prompt_token_ids else request


def decoded_apart(chunks):
    for chunk in chunks:
        choice = chunk.choices[0]
        choice.delta.content = bytes(choice.logprobs.content[0].bytes).decode(errors="replace")
    return chunks


def cumulative(chunks):
    for chunk, text in zip(chunks, list(itertools.accumulate(chunk.text for chunk in chunks)), strict=True):
        chunk.choices[0].delta.content = text
    return chunks


def one_index(chunks):
    for chunk in chunks:
        chunk.choices[0].index = 0
    return chunks


class RefusesWhatItDeclares(ToyEngine):
    def start(self, generations):
        if any(generation.request.config.min_p for generation in generations):
            raise UnsupportedError("no min_p here")
        super().start(generations)


class SwallowsKeywords(ToyEngine):
    def infer(self, infer_requests, request_config=None, *, use_tqdm=None, **keywords):
        return super().infer(infer_requests, request_config, use_tqdm=use_tqdm)


class FinishOrder(ToyEngine):
    def infer(self, *arguments, **keywords):
        return sorted(super().infer(*arguments, **keywords), key=lambda response: response.usage.completion_tokens)


class SameSeedForRepeats(ToyEngine):
    def infer(self, infer_requests, request_config=None, **keywords):
        return super().infer(infer_requests, [request_config] * len(infer_requests), **keywords)


class EditsTheConfig(ToyEngine):
    def infer(self, infer_requests, request_config=None, **keywords):
        request_config.stop.append("</s>")
        return super().infer(infer_requests, request_config, **keywords)


class BoundToOneLoop(ToyEngine):
    used = False

    async def infer_async(self, *arguments):
        if self.used:
            raise RuntimeError("Event loop is closed")
        self.used = True
        return await super().infer_async(*arguments)


class MixesUpThreads(ToyEngine):
    """Keeps the request in an attribute, where the next thread's replaces it."""

    def __init__(self):
        super().__init__()
        self.together = threading.Barrier(4)

    def infer(self, infer_requests, *arguments, **keywords):
        self.current = infer_requests
        if threading.current_thread().name.startswith("ThreadPool"):
            self.together.wait()
        return super().infer(self.current, *arguments, **keywords)


class IgnoresEos(ToyEngine):
    def start(self, generations):
        for generation in generations:
            object.__setattr__(generation.request, "stop_ids", frozenset(generation.request.config.stop_token_ids))
        super().start(generations)


class StaleDecoding(ToyModel):
    def logits(self, tokens, written):
        return super().logits(tokens, written) * (1.05 if written > 16 else 1)


class LeakyPadding(ToyModel):
    def logits(self, tokens, written):
        return super().logits(tokens, written) * (1 + 0.01 * len(self.rows))


class NeighboursPenalty(ToyModel):
    def choose(self, rules, choice, tokens):
        strongest = max(row[1].frequency_penalty for row in self.rows)
        return super().choose(dataclasses.replace(rules, frequency_penalty=strongest), choice, tokens)


class OneNoiseForAllChoices(ToyModel):
    def choose(self, rules, choice, tokens):
        return super().choose(rules, 0, tokens)


class RepetitionOfOutputOnly(ToyModel):
    def choose(self, rules, choice, tokens):
        logits, written = self.logits(tokens, 0), tokens[rules.prompt_length :]
        logits[written] /= rules.repetition_penalty
        return Token(int(logits.argmax())) if rules.repetition_penalty != 1 else super().choose(rules, choice, tokens)


class TemperatureLast(ToyModel):
    """Cuts the distribution at temperature 1, as llama.cpp does unless told otherwise."""

    def rules(self, request):
        rules = super().rules(request)
        return dataclasses.replace(rules, min_p=rules.min_p ** (1 / (rules.temperature or 1)))


class TopPBeforeTopK(ToyModel):
    def choose(self, rules, choice, tokens):
        if rules.top_k and rules.top_p < 1:
            held = float(self.logits(tokens, 0).softmax(0).topk(rules.top_k).values.sum())
            rules = dataclasses.replace(rules, top_p=min(1, rules.top_p / held))
        return super().choose(rules, choice, tokens)


class WritesPastEos(ToyModel):
    def rules(self, request):
        return dataclasses.replace(super().rules(request), min_tokens=0)


class NeverFlushes(ToyModel):
    def add(self, generation):
        generation.cached_tokens = len(generation.request.prompt_token_ids) - 1
        super().add(generation)


class IgnoresCancel(ToyModel):
    def remove(self, generation):
        pass

    def schedule(self):
        """Only beside a live request, so that how far it gets does not depend on the machine's load."""
        return super().schedule() if any(not row[0].done for row in self.rows) else None

    def emit(self, row, token):
        generation, rules, _, tokens = row
        wanted = super().emit(row, token)
        return wanted or (generation.error and len(tokens) - rules.prompt_length < generation.request.max_tokens)


def drifting_key():
    keys = itertools.count()
    return ToyEngine(with_rules(lambda rules: {"key": next(keys)}))


def windowed():
    return ToyEngine(with_logits(lambda logits, tokens: ToyModel().logits(tokens[-32:], 0)))


def swapped_penalties(rules):
    return {"presence_penalty": rules.frequency_penalty, "frequency_penalty": rules.presence_penalty}


def tempered_unless_greedy(rules):
    return {"logprobs_mode": rules.logprobs_mode and "tempered"}


def unsteered(**changes):
    """Loses fields that only an engine which scores and constrains has."""
    return tampering(config=lambda config: changes, base=SteeredEngine)


def editing_scores(edit):
    class Editing(SteeredEngine):
        def score(self, pairs):
            return [score.model_copy(update=edit(score)) for score in super().score(pairs)]

    return Editing


class ScoresWithTheNextLogits(SteeredModel):
    def read(self, writer, tokens, position):
        seen = tokens[: position + 2]
        return sample(self.logits(seen, 0)[None], writer.draws(0, tokens, position))[0]


def without_bounds(config):
    schema = config.json_schema
    return {"json_schema": schema and schema | {"properties": {**schema["properties"], "qx": {"enum": [7]}}}}


POOLING_CHECKS = ["pooling_batches", "pooling_limits", "embedding_options", "reranking"]


class Pooling(ToyEngine):
    """Embeds and reranks by counting letters."""

    def __init__(self, reorder=list, **forced):
        super().__init__()
        self.reorder, self.forced = reorder, forced

    def run_pooling(self, inputs, config, *_):
        config, context = config.model_copy(update=self.forced), self.info.max_model_len

        def pooled(text):
            if len(text) > context and not config.truncate:
                return InvalidRequestError("it is too long")
            values = np.array([1.0 + text.count(letter) for letter in " aeiou"[: config.dimensions]])
            return Pooled(values / np.linalg.norm(values), min(len(text), context))

        return self.reorder([pooled("".join(each)) for each in inputs])

    async def run_pooling_async(self, inputs, config, _):
        return self.run_pooling(inputs, config)

    def pool(self, task, inputs, **options):
        results = super().pool(task, inputs, **options)
        return [each._replace(values=each.values[:1]) for each in results] if task == "rerank" else results


FAULTS = {
    "embeds out of order": ("pooling_batches", lambda: Pooling(lambda results: results[::-1])),
    "cuts inputs unasked": ("pooling_limits", lambda: Pooling(truncate=True)),
    "ignores dimensions": ("embedding_options", lambda: Pooling(dimensions=None)),
    "ranks by others' scores": ("reranking", lambda: Pooling(lambda results: results[::-1])),
    "leaves out the prompt's logprobs": ("prompt_logprobs", unsteered(prompt_logprobs=None, prompt_logprobs_start=0)),
    "ignores prompt_logprobs_start": ("prompt_logprobs", unsteered(prompt_logprobs_start=0)),
    "scores a prompt one place late": ("prompt_logprobs", lambda: SteeredEngine(ScoresWithTheNextLogits())),
    "writes a token for max_tokens=0": ("no_tokens", unsteered(max_tokens=1)),
    "scores nothing for max_tokens=0": ("no_tokens", unsteered(prompt_logprobs=None)),
    "scores a continuation one place late": ("scoring", lambda: SteeredEngine(ScoresWithTheNextLogits())),
    "scores everything 0": ("scoring", editing_scores(lambda score: {"logprob": 0.0})),
    "scores only the last token": ("scoring", editing_scores(lambda score: {"tokens": score.tokens[-1:]})),
    "calls everything greedy": ("scoring", editing_scores(lambda score: {"is_greedy": True})),
    "ignores json_schema": ("json_schema", unsteered(json_schema=None)),
    "drops a schema's bounds": ("json_schema", tampering(config=without_bounds, base=SteeredEngine)),
    "ignores regex": ("regex", unsteered(regex=None)),
    "ignores choices": ("choices", unsteered(choices=None)),
    "reads choices as a regex": (
        "choices",
        tampering(config=lambda c: {"choices": None, "regex": c.choices and "|".join(c.choices)}, base=SteeredEngine),
    ),
    "ignores grammar": ("grammar", unsteered(grammar=None)),
    "has no finish reason": ("answer", setting("choices.0.finish_reason", lambda reason: None)),
    "miscounts the prompt": ("answer", setting("prompt_token_ids", lambda ids: ids[1:])),
    "stops at 16 tokens": ("max_tokens", tampering(config=lambda config: {"max_tokens": min(config.max_tokens, 16)})),
    "says stop when cut off": ("max_tokens", setting("choices.0.finish_reason", lambda reason: "stop")),
    "loses the first character": ("text_matches_ids", setting("choices.0.message.content", lambda text: text[1:])),
    "adds a BOS to ids": ("prompt_token_ids", tampering(request=with_bos)),
    "reads only the last message": ("messages", tampering(request=only_last_message)),
    "sees only a window": ("whole_prompt", windowed),
    "truncates long prompts": ("long_prompt", tampering(request=truncated)),
    "swallows keywords": ("bad_requests", SwallowsKeywords),
    "refuses what it declares": ("capabilities", RefusesWhatItDeclares),
    "drops the last logprob": ("logprobs", setting("choices.0.logprobs.content", lambda content: content[:-1])),
    "returns no logprobs": ("logprobs", dropping(logprobs=False)),
    "reports logits": ("logprobs", setting("choices.0.logprobs.content.0.logprob", lambda value: value + 9)),
    "lists too few candidates": ("top_logprobs", dropping(top_logprobs=1)),
    "reports tempered logprobs": ("raw_logprobs", sampling(tempered_unless_greedy)),
    "reports processed logprobs": ("raw_logprobs", dropping(logprobs_mode="processed")),
    "ignores tempered mode": ("tempered_logprobs", dropping(logprobs_mode="raw")),
    "ignores processed mode": ("processed_logprobs", dropping(logprobs_mode="tempered")),
    "has a stale KV cache": ("decoding_matches_prefill", model(StaleDecoding)),
    "samples at temperature 0": ("greedy", sampling(lambda rules: {"temperature": rules.temperature or 1})),
    "ignores the temperature": ("temperature", sampling(lambda rules: {"temperature": rules.temperature and 1.0})),
    "applies the temperature twice": ("temperature", sampling(lambda rules: {"temperature": rules.temperature**3})),
    "keeps the top 50": ("whole_vocabulary", sampling(lambda rules: {"top_k": rules.top_k or 50})),
    "ignores top_k": ("top_k", ignoring(top_k=0)),
    "keeps one token too many": ("top_k", sampling(lambda rules: {"top_k": rules.top_k + (rules.top_k > 1)})),
    "ignores top_p": ("top_p", ignoring(top_p=1.0)),
    "drops the token that crosses top_p": ("top_p", sampling(lambda r: {"top_p": r.top_p if r.top_p == 1 else 1e-9})),
    "ignores min_p": ("min_p", ignoring(min_p=0.0)),
    "cuts before the temperature": ("sampling_order", model(TemperatureLast)),
    "judges top_p before top_k": ("sampling_order", model(TopPBeforeTopK)),
    "ignores the seed": ("seed_repeats", drifting_key),
    "takes seed 0 for none": ("seed_repeats", tampering(config=lambda config: {"seed": config.seed or None})),
    "has one fixed seed": ("seed_matters", dropping(seed=42)),
    "seeds unseeded requests": ("unseeded_samples", tampering(config=lambda config: {"seed": config.seed or 42})),
    "gives repeats one sample": ("repeated_prompts", SameSeedForRepeats),
    "reports another seed": ("reported_seed", setting("config.seed", lambda seed: seed + 1)),
    "builds one choice": ("n_choices", dropping(n=1)),
    "copies its choices": ("n_choices", model(OneNoiseForAllChoices)),
    "ignores presence_penalty": ("presence_penalty", ignoring(presence_penalty=0.0)),
    "counts presence each time": ("presence_penalty", sampling(swapped_penalties)),
    "ignores frequency_penalty": ("frequency_penalty", ignoring(frequency_penalty=0.0)),
    "counts frequency once": ("frequency_penalty", sampling(swapped_penalties)),
    "counts the prompt for frequency": ("frequency_penalty", ignoring(prompt_length=0)),
    "ignores repetition_penalty": ("repetition_penalty", ignoring(repetition_penalty=1.0)),
    "rewards repetition": ("repetition_penalty", sampling(lambda r: {"repetition_penalty": 1 / r.repetition_penalty})),
    "leaves the prompt unpenalised": ("repetition_counts_prompt", model(RepetitionOfOutputOnly)),
    "ignores logit_bias": ("logit_bias", ignoring(bias=())),
    "scales logit_bias": ("logit_bias", sampling(lambda rules: {"bias": [(id, by / 2) for id, by in rules.bias]})),
    "ignores stop": ("stop", dropping(stop=[])),
    "keeps the stop string": ("stop", dropping(include_stop_str_in_output=True)),
    "takes stops in list order": ("stop", tampering(config=lambda config: {"stop": config.stop[:1]})),
    "never keeps the stop string": ("include_stop", dropping(include_stop_str_in_output=False)),
    "ignores stop ids": ("stop_token_ids", dropping(stop_token_ids=[])),
    "runs past EOS": ("eos", IgnoresEos),
    "ignores ignore_eos": ("ignore_eos", dropping(ignore_eos=False)),
    "ignores min_tokens": ("min_tokens", dropping(min_tokens=0)),
    "samples EOS before min_tokens": ("min_tokens", model(WritesPastEos)),
    "drops a chunk": ("stream_joins", tampering(chunks=lambda chunks: chunks[1:])),
    "never ends its stream": ("stream_joins", tampering(chunks=lambda chunks: chunks[:-1])),
    "streams cumulative text": ("stream_joins", tampering(chunks=cumulative)),
    "streams the stop": ("stream_hides_stop", tampering(config=lambda c: {"include_stop_str_in_output": c.stream})),
    "decodes each token alone": ("stream_keeps_characters", tampering(chunks=decoded_apart)),
    "streams all choices as one": ("stream_choices", tampering(chunks=one_index)),
    "is bound to one event loop": ("async_calls", BoundToOneLoop),
    "returns results as they finish": ("batch_order", FinishOrder),
    "leaks padding": ("batch_independence", model(LeakyPadding)),
    "applies a neighbour's penalty": ("batch_independence", model(NeighboursPenalty)),
    "mixes up threads": ("threads", MixesUpThreads),
    "loses the batch to one bad request": ("batch_errors", SwallowsKeywords),
    "edits the config": ("inputs_unchanged", EditsTheConfig),
    "only pretends to flush": ("prefix_cache", model(NeverFlushes)),
    "works on for a closed stream": ("closing_stops_work", model(IgnoresCancel)),
    "works on after a cancel": ("cancel_stops_work", model(IgnoresCancel)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_by_name(fault):
    name, build = FAULTS[fault]
    with build() as engine:
        (result,) = check_engine(engine, only=[name]).results
    assert result.status == "failed", result
    # A check that merely crashed has not understood the fault.
    assert not result.detail.startswith("it raised") or name in ("async_calls", "batch_errors"), result


def test_every_check_can_fail():
    assert {name for name, _ in FAULTS.values()} == set(list_checks())


def test_the_engines_they_are_made_from_pass():
    steered = ["prompt_logprobs", "scoring", "json_schema", "regex", "choices", "grammar"]
    with ToyEngine() as engine:
        report = check_engine(engine)
    assert report.named("refused") == steered, report
    assert set(list_checks()) - set(report.named("passed")) == {"prefix_cache", *steered, *POOLING_CHECKS}, report
    with Pooling() as engine:
        assert check_engine(engine, only=POOLING_CHECKS).named("passed") == POOLING_CHECKS
    with SteeredEngine() as engine:
        report = check_engine(engine, only=[*steered, "no_tokens"])
    assert len(report.named("passed")) == len(report.results), report


def test_a_fault_is_not_blamed_on_other_options():
    with ignoring(presence_penalty=0.0)() as engine:
        assert check_engine(engine).named("failed") == ["presence_penalty"]


@pytest.mark.parametrize("refuses", [(), ("logprobs", "top_logprobs")], ids=["with logprobs", "with text alone"])
@pytest.mark.parametrize(
    "fault",
    [
        *("ignores the seed", "ignores top_k", "ignores top_p", "ignores presence_penalty", "ignores logit_bias"),
        *("ignores repetition_penalty", "keeps the stop string", "drops a chunk", "reads only the last message"),
        "samples at temperature 0",
    ],
)
def test_a_fault_is_caught_with_no_ids(fault, refuses):
    name, build = FAULTS[fault]
    with HostedEngine(build(), refuses) as engine:
        assert check_engine(engine, only=[name]).named("failed") == [name]


def test_an_engine_that_finishes_cancelled_work_first_is_caught_by_the_wait(monkeypatch):
    class OneAtATime(IgnoresCancel):
        steps = 0

        def schedule(self):
            self.steps += bool(self.rows)
            return self.rows[:1] or None

    stepper = OneAtATime()
    monkeypatch.setattr(cancelling, "monotonic", lambda: stepper.steps / 10)
    with HostedEngine(ToyEngine(stepper)) as engine:
        (result,) = check_engine(engine, only=["closing_stops_work"]).results
    assert (result.status, "three times over" in result.detail) == ("failed", True), result


@pytest.mark.parametrize(("promises", "status"), [(False, "passed"), (True, "failed")])
def test_an_engine_that_promises_the_same_bits_is_held_to_them_in_a_stream(promises, status):
    def nudged(chunks):
        chunks[0].choices[0].logprobs.content[0].logprob -= 1e-6
        return chunks

    with tampering(chunks=nudged)() as engine:
        engine.info = engine.info.model_copy(update={"batch_invariant": promises})
        assert check_engine(engine, only=["stream_joins"]).named(status) == ["stream_joins"]


def test_a_fault_that_the_response_owns_up_to_is_inexact():
    exact = Capabilities.everything().exact - {"repetition_penalty"}
    capabilities = Capabilities(exact=exact, inexact={"repetition_penalty": "counts only the output"})
    with ToyEngine(RepetitionOfOutputOnly(), capabilities) as engine:
        report = check_engine(engine, only=["repetition_penalty", "repetition_counts_prompt"])
    assert ([result.status for result in report.results], report.ok) == (["passed", "inexact"], True)


@pytest.mark.parametrize("refuses", [None, (), ("logprobs",)], ids=["with ids", "with logprobs", "with text alone"])
def test_rounding_is_not_a_fault(refuses):
    times_seen = collections.Counter()

    def round_anew(logits, tokens):
        times_seen[tuple(tokens)] += 1
        noise = torch.Generator().manual_seed(hash((times_seen[tuple(tokens)], *tokens)) % 2**32)
        return logits + 0.2 * torch.rand(len(logits), generator=noise)

    with ToyEngine(with_logits(round_anew), dtype="bfloat16") as engine:
        # That check draws its own seeds, and this test must repeat.
        report = check_engine(engine if refuses is None else HostedEngine(engine, refuses), skip=["reported_seed"])
    assert report.ok, str(report)
