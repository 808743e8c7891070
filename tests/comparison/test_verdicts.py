"""Pairs of engines that differ in one known way, and the verdict that each must get."""

import types

import pytest
import tiny
import torch
from scripted import ScriptedEngine
from tiny import EOS, TEMPLATE, byte_tokenizer, metaspace_tokenizer
from toy import HostedEngine, SteeredEngine, SteeredModel, ToyEngine, ToyModel, with_logits, with_rules

from framework import Capabilities, InferRequest, InvalidRequestError, UnsupportedError, compare, load_engine

PROMPTS = ["Name a river.", "good night", "Hello"]
SHORT = {"max_tokens": 24}
NO_LOGPROBS = ("logprobs", "top_logprobs")


@pytest.fixture(scope="module")
def toy():
    with ToyEngine() as engine:
        yield engine


def verdicts(comparison):
    return {prompt.verdict for prompt in comparison.prompts}


def noisy(size, **settings):
    noise = torch.rand(1000, generator=torch.Generator().manual_seed(0))
    return ToyEngine(with_logits(lambda logits, _: logits + size * noise[: len(logits)]), **settings)


def scaled(factor, **settings):
    return ToyEngine(with_logits(lambda logits, _: logits * factor), **settings)


def tie_broken_for(winner):
    """Tokens 40 and 41 lead by far as the sixth token of the prompt and answer, and all but tie."""

    def tie(logits, tokens):
        if len(tokens) == 5:
            logits[[40, 41]] = 30.0
            logits[winner] += 0.001
        return logits

    return ToyEngine(with_logits(tie))


def true_logprobs(model, answer):
    prompt, written = answer.prompt_token_ids, [token.token_id for token in answer.tokens]
    rows = (model.logits(prompt + written[:at], at).log_softmax(0) for at in range(len(written)))
    return [float(row[token_id]) for row, token_id in zip(rows, written, strict=True)]


def without_merges():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.model.dropout = 1.0
    return tokenizer


def test_an_engine_is_identical_to_itself(toy):
    comparison = compare(toy, toy, PROMPTS)
    assert (verdicts(comparison), comparison.ok) == ({"identical"}, True)
    assert [(each.divergence, each.max_difference, len(each.a.tokens)) for each in comparison.prompts] == [
        (None, 0, 64)
    ] * 3


def test_the_local_backends_differ_only_by_rounding(folder):
    with load_engine(folder, "native") as native, load_engine(folder, "transformers") as transformers:
        for config in (SHORT, SHORT | {"temperature": 1}):  # they share their noise, and compare gives them one seed
            comparison = compare(native, transformers, PROMPTS, config)
            assert comparison.ok, str(comparison)
            assert 0 < max(prompt.max_difference for prompt in comparison.prompts) < 1e-3


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_a_near_tie_is_rounding_with_its_place_and_margins(penalty):
    request = InferRequest(prompt_token_ids=[40, 41, 52])
    comparison = compare(tie_broken_for(40), tie_broken_for(41), [request], SHORT | {"repetition_penalty": penalty})
    (prompt,) = comparison.prompts
    parting = prompt.divergence
    assert (prompt.verdict, parting.position, parting.token_a, parting.token_b) == ("rounding", 2, "F", "G")
    assert (parting.margin_a, parting.margin_b) == pytest.approx((0.001 / penalty, 0.001 / penalty), abs=2e-5)


def test_margins_count_the_penalties():
    def logits_with(extra):
        def fixed(logits, tokens):
            logits[40], logits[41] = 30.0, 28.5 + extra
            return logits

        return ToyEngine(with_logits(fixed))

    config = {"max_tokens": 3, "presence_penalty": 1.0, "logit_bias": {41: 0.5}}
    (prompt,) = compare(logits_with(-0.001), logits_with(0.001), ["Hi"], config).prompts
    assert (prompt.verdict, prompt.divergence.position) == ("rounding", 1)
    assert prompt.divergence.margin_a == pytest.approx(0.001, abs=2e-5)


def test_every_forced_logprob_is_the_models_own(toy):
    """The models share nothing, so most tokens are far outside the other's candidates."""
    other = with_logits(lambda logits, _: logits.flip(0))
    comparison = compare(toy, ToyEngine(other), PROMPTS, SHORT | {"frequency_penalty": 0.5})
    assert verdicts(comparison) == {"fault"}
    for answer in (answer for prompt in comparison.prompts for answer in (prompt.a, prompt.b)):
        assert [token.logprob_a for token in answer.tokens] == pytest.approx(
            true_logprobs(ToyModel(), answer), abs=1e-4
        )
        assert [token.logprob_b for token in answer.tokens] == pytest.approx(true_logprobs(other, answer), abs=1e-4)


@pytest.mark.parametrize("how", ["refuses a bias", "hides that its logprobs follow the bias"])
def test_a_token_that_cannot_be_forced_is_unscored_and_never_wrong(toy, how):
    class Flipped(ToyModel):
        def logits(self, tokens, written):
            return super().logits(tokens, written).flip(0)

        def rules(self, request):
            return with_rules(lambda rules: {"logprobs_mode": "processed"}).rules(request)

    exact = Capabilities.everything().exact - ({"logit_bias"} if how == "refuses a bias" else set())
    (prompt,) = compare(toy, ToyEngine(Flipped(), Capabilities(exact=exact)), ["Hello"], SHORT).prompts
    scored = list(zip(prompt.a.tokens, true_logprobs(Flipped(), prompt.a), strict=True))
    assert any(token.logprob_b is None for token, _ in scored)
    assert all(token.logprob_b in (None, pytest.approx(value, abs=1e-4)) for token, value in scored)


def test_logprobs_listed_as_inexact_are_asked_for_again(toy):
    capabilities = Capabilities.everything().inexact_when("logprobs", lambda config: config.temperature, "tempered")
    tempering = ToyEngine(with_rules(lambda rules: {"logprobs_mode": "tempered"}), capabilities)
    assert verdicts(compare(toy, tempering, PROMPTS, SHORT | {"temperature": 0.5})) == {"identical"}


@pytest.mark.parametrize(
    ("other", "config", "verdict", "words"),
    [
        (lambda: noisy(0.002), {}, "rounding", "agree within"),
        (lambda: noisy(0.2, dtype="bfloat16"), {}, "rounding", "agree within"),
        (lambda: noisy(0.2), {}, "fault", "differ by up to"),
        (lambda: scaled(1.15, dtype="bfloat16"), {"max_tokens": 64}, "fault", "differ by"),
        (lambda: ToyEngine(chat_template=TEMPLATE.replace("kind", "rude")), {}, "template", "B has 'rude"),
        (lambda: scaled(2, chat_template=TEMPLATE.replace("kind", "rude")), {}, "fault", "Also, the rendered"),
        (lambda: ToyEngine(chat_template="<s>" + TEMPLATE), {}, "tokenizer", "B has '<s>"),
        (lambda: ToyEngine(tokenizer=metaspace_tokenizer(), chat_template=TEMPLATE), {}, "tokenizer", ""),
        (lambda: ToyEngine(generation={"repetition_penalty": 2}), {}, "options", "repetition_penalty is 1.0 on A"),
        (lambda: ToyEngine(with_rules(lambda _: {"presence_penalty": 2})), {}, "fault", "B chose a token"),
        (lambda: ToyEngine(with_rules(lambda _: {"presence_penalty": 0})), {"presence_penalty": 2}, "fault", "drops"),
        (lambda: ToyEngine(with_rules(lambda _: {"key": 1})), {"temperature": 1}, "sampling", "samples differ"),
        (lambda: HostedEngine(ToyEngine()), {}, "identical", "tokens and logprobs"),
        (lambda: HostedEngine(scaled(2)), {}, "fault", "hidden template"),
        (lambda: HostedEngine(ToyEngine(chat_template=TEMPLATE + "!")), {}, "template", "tokens on A"),
        (lambda: HostedEngine(ToyEngine(), NO_LOGPROBS), {}, "identical", "no logprobs"),
        (lambda: HostedEngine(noisy(9), NO_LOGPROBS), {}, "unknown", "texts differ at character"),
    ],
)
def test_the_cause_is_named(toy, other, config, verdict, words):
    with other() as engine:
        comparison = compare(toy, engine, PROMPTS, SHORT | config)
    assert verdicts(comparison) == {verdict}, str(comparison)
    assert all(words in prompt.explanation for prompt in comparison.prompts), str(comparison)
    assert comparison.ok == (verdict in ("identical", "rounding"))


def test_the_tolerance_widens_for_logits_that_bfloat16_holds_coarsely(toy):
    coarse = ToyEngine(with_logits(lambda logits, _: (logits - 150).bfloat16().float()), dtype="bfloat16")
    comparison = compare(toy, coarse, PROMPTS)
    assert (verdicts(comparison), comparison.tolerance) == ({"rounding"}, 2)
    assert verdicts(compare(toy, coarse, PROMPTS, tolerance=0.5)) == {"fault"}
    assert compare(toy, noisy(0.1, dtype="bfloat16"), PROMPTS).tolerance == 0.5


def test_a_logprob_that_is_not_a_number_is_a_fault(toy):
    class NotANumber(ToyModel):
        def choose(self, rules, choice, tokens):
            return super().choose(rules, choice, tokens)._replace(logprob=float("nan"))

    comparison = compare(toy, ToyEngine(NotANumber(), dtype="bfloat16"), PROMPTS, SHORT)
    assert verdicts(comparison) == {"fault"}
    assert "NaN" not in comparison.model_dump_json() and 'class="shade4" title' in comparison.html()


def test_a_small_fault_in_every_token_shows_in_the_mean(toy):
    (prompt,) = compare(toy, scaled(1.1), ["Hello"], tolerance=0.4).prompts
    assert (prompt.verdict, prompt.max_difference < 0.4, "on average" in prompt.explanation) == ("fault", True, True)


@pytest.mark.parametrize(
    ("tokenizer", "words"), [(without_merges, "the same text has other ids"), (lambda: byte_tokenizer(True), "'<s>")]
)
def test_a_tokenizer_that_splits_or_starts_differently(toy, tokenizer, words):
    (prompt,) = compare(toy, ToyEngine(tokenizer=tokenizer()), [InferRequest(prompt="good night")], SHORT).prompts
    assert (prompt.verdict, prompt.max_difference) == ("tokenizer", 0)
    assert words in prompt.explanation.lower()


@pytest.mark.parametrize("admits", [True, False], ids=["listed as inexact", "unlisted"])
@pytest.mark.parametrize(("text", "verdict"), [("né!", "identical"), ("né?", "unknown")])
def test_a_server_that_joins_a_characters_tokens_is_not_at_fault(admits, text, verdict):
    class Joins(HostedEngine):
        def _hide(self, response):
            entries = response.choices[0].logprobs.content
            if len(entries) > 2:
                entries[1].bytes += entries.pop(2).bytes
                entries[1].top_logprobs = [entries[1].model_copy(update={"bytes": [0], "logprob": -9.0})]
            response.inexact = ["logprobs"] * admits
            return super()._hide(response)

    assert verdicts(compare(ScriptedEngine("né!"), Joins(ScriptedEngine(text)), ["Hi"])) == {verdict}


def test_an_engine_that_misses_an_eos_is_at_fault():
    def ends(logits, tokens):
        logits[EOS + 1] += 100 * (len(tokens) == 4)
        return logits

    engines = ToyEngine(with_logits(ends), generation={"eos_token_id": EOS + 1}), ToyEngine(with_logits(ends))
    (prompt,) = compare(*engines, [InferRequest(prompt="Hi")], SHORT).prompts
    assert (prompt.verdict, prompt.divergence.position, prompt.divergence.token_a) == ("fault", 3, None)
    assert "EOS" in prompt.explanation


@pytest.mark.parametrize(
    ("second", "verdict"),
    [({"max_tokens": 5}, "options"), ({"frequency_penalty": 2}, "options"), ({"top_k": 2, "seed": 5}, "identical")],
)
def test_two_sets_of_options_on_one_engine(toy, second, verdict):
    comparison = compare(toy, toy, PROMPTS, SHORT, SHORT | second, accept=["options"])
    assert (verdicts(comparison), comparison.ok) == ({verdict}, verdict == "options")


@pytest.mark.parametrize("second", [{"regex": "[0-9]+"}, {"choices": ["Nile", "Po"]}, {"num_beams": 3}])
def test_a_constraint_or_a_search_on_one_side_is_no_fault(second):
    with SteeredEngine() as engine:
        found = verdicts(compare(engine, engine, PROMPTS, {"max_tokens": 6}, {"max_tokens": 6, **second}))
    assert "options" in found and found <= {"options", "identical"}


def test_a_processor_that_acts_differently_on_the_two_sides_is_no_fault():
    winners = [41, 40, 41, 40]  # each side's trial, and then its answer

    def favour(token_ids, logits):
        logits[winners.pop()] += 100
        return logits

    with SteeredEngine() as engine:
        (prompt,) = compare(engine, engine, PROMPTS[:1], {"max_tokens": 1, "logits_processors": [favour]}).prompts
    assert (prompt.verdict, "logits_processors has a say" in prompt.explanation) == ("unknown", True)


def test_a_notebook_shows_the_table(toy):
    comparison, shown = compare(toy, toy, PROMPTS[:1], {"max_tokens": 1}), []
    comparison._repr_pretty_(types.SimpleNamespace(text=shown.append), False)
    assert shown[0].endswith("OK: 1 identical (tolerance 0.01)")


def test_a_prompt_that_fails_costs_no_other(toy):
    comparison = compare(toy, toy, ["x" * 600, *["Hi"] * 17, "\ud800"], {"max_tokens": 2})
    assert [prompt.verdict for prompt in comparison.prompts] == ["error", *["identical"] * 17, "error"]
    assert "A failed: the prompt has" in comparison.prompts[0].explanation and not comparison.ok
    assert type(comparison).model_validate_json(comparison.model_dump_json()) == comparison


def test_a_refused_option_stops_it_before_any_real_work(toy):
    limited = ToyEngine(capabilities=Capabilities(exact=frozenset({"temperature"})))
    with pytest.raises(UnsupportedError, match=r"engine B: .* cannot do min_p"):
        compare(toy, limited, PROMPTS, {"min_p": 0.1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"requests": "Hello"}, "list of requests"),
        ({"requests": []}, "1 to 1000"),
        ({"requests": iter(lambda: "Hi", None)}, "1 to 1000"),
        ({"requests": ["Hi", 5]}, "request 1"),
        ({"config": {"n": 2}}, "n cannot be set"),
        ({"config_b": {"logprobs_mode": "tempered"}}, "logprobs_mode cannot be set"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"accept": ["roundng"]}, "did you mean 'rounding'"),
        ({"b": "native"}, "loaded engine"),
    ],
)
def test_a_mistake_is_named(toy, arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        compare(**{"a": toy, "b": toy, "requests": PROMPTS} | arguments)


def test_an_engine_that_can_score_is_not_asked_to_generate_its_way_there():
    class Mirrored(SteeredModel):
        requests = 0

        def add(self, generation):
            self.requests += 1
            super().add(generation)

        def logits(self, tokens, written):
            return super().logits(tokens, written).flip(0)

    with SteeredEngine() as plain, SteeredEngine(other := Mirrored()) as mirrored:
        (prompt,) = compare(plain, mirrored, PROMPTS[:1], SHORT).prompts
    assert [token.logprob_b for token in prompt.a.tokens] == pytest.approx(true_logprobs(other, prompt.a), abs=1e-4)
    assert other.requests == 3  # the trial, its own answer, and the other's


def test_tokens_are_forced_under_the_requests_adapter(folder, model, tmp_path):
    adapted = tiny.random_adapter(tmp_path, model)
    with load_engine(folder, "native", threads=1) as a, load_engine(folder, "native", threads=1) as b:
        a.load_adapter("own", tmp_path)
        tiny.random_adapter(tmp_path, model, seed=1)
        b.load_adapter("own", tmp_path)
        (prompt,) = compare(a, b, [InferRequest(prompt="Hi", adapter="own")], SHORT).prompts
        context = a.tokenize("Hi")
    ids = [token.token_id for token in prompt.b.tokens]
    rows = adapted(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)
    expected = rows[range(len(ids)), ids].tolist()
    assert [token.logprob_a for token in prompt.b.tokens] == pytest.approx(expected, abs=1e-3)
