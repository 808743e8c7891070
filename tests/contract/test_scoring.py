import asyncio

import pytest
import tiny
import torch
from checks import bits, ids, is_idle, one
from parity import assert_scores_prompt

from framework import BatchError, InferRequest, InvalidRequestError, load_engine


def oracle(model, context, continuation, temperature=1.0):
    with torch.no_grad():
        logits = model(torch.tensor([context + continuation[:-1]])).logits[0, len(context) - 1 :]
    return (logits / temperature).log_softmax(-1).gather(1, torch.tensor(continuation)[:, None])[:, 0].tolist()


def numbers(score):
    return [token.logprob for token in score.tokens]


CONTEXTS = [tiny.random_ids(length, length) for length in (1, 16, 37, 200)]
PAIRS = [(context, tiny.random_ids(length, 99 + length)) for context in CONTEXTS for length in (1, 2, 5, 17, 300)]


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_scores_equal_plain_transformers(engine, model, temperature):
    for (context, continuation), score in zip(PAIRS, engine.score(PAIRS, temperature=temperature), strict=True):
        assert [token.token_id for token in score.tokens] == continuation
        assert numbers(score) == pytest.approx(oracle(model, context, continuation, temperature or 1), abs=1e-3)
        assert score.logprob == pytest.approx(sum(numbers(score)))
    assert is_idle(engine)


def test_a_prompts_logprobs(engine, model):
    assert_scores_prompt(engine, model, candidates=3)


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}])
def test_every_prompt_token_has_its_rank(engine, model, search):
    prompt = CONTEXTS[2]
    with torch.no_grad():
        order = model(torch.tensor([prompt])).logits[0].argsort(descending=True).tolist()
    entries = one(engine, ids(prompt), max_tokens=1, prompt_logprobs=0, **search).prompt_logprobs[1:]
    assert [entry.rank for entry in entries] == [row.index(token) + 1 for row, token in zip(order, prompt[1:])]  # noqa: B905


def test_no_output_at_all(engine, model):
    full = tiny.random_ids(tiny.CONTEXT)
    response = one(engine, ids(full), max_tokens=0, prompt_logprobs=0, n=2)
    assert [(each.token_ids, each.finish_reason) for each in response.choices] == [([], "length")] * 2
    assert (response.text, response.usage.completion_tokens, response.config.max_tokens) == ("", 0, 0)
    scored = [entry.logprob for entry in response.prompt_logprobs[1:]]
    assert scored == pytest.approx(oracle(model, full[:1], full[1:]), abs=1e-3)
    assert one(engine, ids([5]), max_tokens=0, prompt_logprobs=0).prompt_logprobs == [None]


def test_a_greedy_answer_is_told_from_any_other(engine):
    written = one(engine, ids(CONTEXTS[2]), temperature=0, max_tokens=6, ignore_eos=True).choices[0].token_ids
    other = [*written[:-1], (written[-1] + 1) % tiny.VOCAB]
    greedy, not_greedy = engine.score([(CONTEXTS[2], written), (CONTEXTS[2], other)], top_logprobs=2)
    assert (greedy.is_greedy, not_greedy.is_greedy) == (True, False)
    assert [len(token.top_logprobs) for token in greedy.tokens] == [2] * 6
    assert engine.score([(CONTEXTS[2], written)])[0].tokens[0].top_logprobs == []


@pytest.mark.parametrize(
    "options",
    [{}, {"enable_prefix_caching": False}, {"num_blocks": 80, "block_size": 7, "max_num_batched_tokens": 23}],
    ids=["warm", "cold", "preempted"],
)
def test_native_scores_repeat_the_logprobs_of_generation(folder, options):
    config = {"seed": 1, "n": 3, "max_tokens": 150, "temperature": 0.7, "top_logprobs": 2, "ignore_eos": True}
    with load_engine(folder, "native", **options) as engine:
        for mode, temperature in [("raw", None), ("tempered", 0.7)]:
            responses = engine.infer(list(map(ids, CONTEXTS)), config | {"logprobs_mode": mode})
            rollouts = [(each.prompt_token_ids, choice) for each in responses for choice in each.choices]
            pairs = [(prompt, choice.token_ids) for prompt, choice in rollouts]
            scores = engine.score(pairs, temperature=temperature, top_logprobs=2)
            assert [score.tokens for score in scores] == [choice.logprobs.content for _, choice in rollouts]
        echoed = engine.infer([ids(a + b) for a, b in pairs], {"max_tokens": 0, "prompt_logprobs": 0})
        for (context, _), score, response in zip(pairs, engine.score(pairs), echoed, strict=True):
            entries = [entry.model_dump(exclude={"rank"}) for entry in response.prompt_logprobs[len(context) :]]
            assert entries == [token.model_dump() for token in score.tokens]
        assert is_idle(engine) and (engine.stats().preemptions > 0) == ("num_blocks" in options)


def test_native_runs_a_context_once_and_only_the_logits_that_are_read(folder):
    with load_engine(folder, "native", enable_prefix_caching=False) as engine:
        runner, plans = engine._loop._stepper.runner, []
        forward = runner.forward
        runner.forward = lambda plan: (plans.append(plan), forward(plan))
        engine.score([(CONTEXTS[2], continuation) for continuation in ([5], [6], [7, 8], [9, 10, 11])])
    assert sum(len(chunk.tokens) for plan in plans for chunk in plan.chunks) == len(CONTEXTS[2]) + 1 + 2
    assert sum(len(plan.logit_rows) for plan in plans) == 1 + 1 + 2


def test_scoring_beside_generation_changes_neither(engine):
    config = {"seed": 2, "max_tokens": 40, "ignore_eos": True}
    alone, scores = one(engine, "Hi", **config), engine.score(PAIRS)
    handle = engine.submit("Hi", config)
    for score, other in zip(asyncio.run(engine.score_async(PAIRS)), scores, strict=True):
        assert numbers(score) == pytest.approx(numbers(other), abs=1e-4)
    assert bits(handle.result()) == bits(alone)


@pytest.mark.parametrize(
    ("context", "continuation", "tokens"),
    [
        ("good", " night", [" night"]),
        ("good ", "night", [" night"]),  # a trailing space goes to the continuation
        ("good nig", "ht", [" night"]),  # and so does a token that spans the two
        ("good nig", "ht river", [" night", " river"]),
        ("", "good", ["good"]),
        (InferRequest(prompt="good "), "night", [" night"]),
        ([5], " night</s>", [" night", "</s>"]),
    ],
)
def test_how_text_is_split(engine, context, continuation, tokens):
    (score,) = engine.score([(context, continuation)])
    assert [token.token for token in score.tokens] == tokens and score.logprob < 0


def test_a_chat_context_is_the_prompt_that_generation_gets(engine):
    chat = [{"role": "user", "content": "Hi"}]
    prompt, reply = one(engine, chat, max_tokens=1).prompt_token_ids, engine.tokenize(" blue")
    first, second = engine.score([(chat, " blue"), (prompt, reply)])
    assert numbers(first) == pytest.approx(numbers(second), abs=1e-5)


def test_text_after_ids_gets_no_space_of_its_own(tmp_path, backend):
    tokenizer = tiny.metaspace_tokenizer()
    with load_engine(tiny.save(tmp_path, tokenizer=tokenizer), backend) as engine:
        (score,) = engine.score([(engine.tokenize("good night"), "s")])
    assert [token.token for token in score.tokens] == ["s"]


def test_labels(engine, model):
    labels = [" green", " blue", 7, "xy"]
    shares, plain = (engine.label_probabilities(["good"], labels, normalize=each)[0] for each in (True, False))
    context = engine.tokenize("good")
    expected = [sum(oracle(model, context, [7] if each == 7 else engine.tokenize(each))) for each in labels]
    assert list(plain.values()) == pytest.approx(torch.tensor(expected).exp().tolist(), rel=1e-3)
    assert shares == pytest.approx({label: each / sum(plain.values()) for label, each in plain.items()})


def test_labels_start_from_one_place_where_only_one_merges_with_the_context(engine, model):
    shares, context = engine.label_probabilities(["good nig"], ["ht", "x"])[0], engine.tokenize("good")
    odds = sum(oracle(model, context, engine.tokenize(" night"))) - sum(
        oracle(model, context, engine.tokenize(" nigx"))
    )
    assert shares["ht"] == pytest.approx(torch.tensor(odds).sigmoid().item(), abs=1e-4)


def test_a_pair_may_fill_the_context_and_predict_one_more(engine):
    full = tiny.random_ids(tiny.CONTEXT + 2)
    assert len(engine.score([(full[:1], full[1:-1])])[0].tokens) == tiny.CONTEXT
    with pytest.raises(InvalidRequestError, match=f"pair 0: the pair has {tiny.CONTEXT + 2} tokens"):
        engine.score([(full[:1], full[1:])])


@pytest.mark.parametrize(
    ("pair", "cause"),
    [(("a", ""), "empty"), (("a", [tiny.VOCAB]), "holds id"), ("ab", "expected"), ((3, "a"), "expected InferRequest")],
)
def test_a_bad_pair_fails_alone(engine, pair, cause):
    with pytest.raises(InvalidRequestError, match=f"pair 1: .*{cause}"):
        engine.score([("a", "b"), pair])
    good, bad = engine.score([("a", "b"), pair], return_exceptions=True)
    assert good.logprob < 0 and isinstance(bad, InvalidRequestError)


def test_broken_logits_are_an_error_and_not_a_score(tmp_path, backend):
    model = tiny.random_model()
    model.get_input_embeddings().weight.data[9] = torch.nan
    with load_engine(tiny.save(tmp_path, model), backend) as engine, pytest.raises(BatchError) as raised:
        engine.score([([5], [6, 7]), ([4], [9, 7, 8])])
    assert raised.value.results[0].logprob < 0 and "NaN" in str(raised.value.results[1])
