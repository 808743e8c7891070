import json
import math

import pytest
from answering import SEEDED, AnsweringEngine, by_sample, sample_number
from checks import wait_until
from hypothesis import given
from hypothesis import strategies as st
from scripted import ScriptedEngine

from framework import EngineError, InferRequest, InvalidRequestError, UnsupportedError
from framework.backend import Token
from framework_scaffolding import BestOfN, ConfidenceVote, MajorityVote, ScaffoldingLlm, StepBeamSearch, ToolLoop
from framework_scaffolding.controllers.tally import Ballot, ballots_needed


def solve(controller, workers, prompt="Hi", **config):
    with ScaffoldingLlm(controller, workers) as llm:
        return llm.generate(prompt, SEEDED | config)


def test_the_first_sample_with_the_commonest_answer_wins():
    response = solve(MajorityVote(n=6), by_sample("no idea", "It is 3", "4.0 eggs", "$4", "unsure", "pass"))
    assert response.text == "4.0 eggs"
    assert response.outputs[0].details == {"answer": "4", "votes": {"3": 1, "4": 2}, "sample": 2, "samples": 6}


@pytest.mark.parametrize("early_stop", [False, True])
def test_a_sample_that_was_cut_off_before_its_answer_votes_only_if_no_other_can(early_stop):
    def votes(*texts):
        response = solve(MajorityVote(n=3, early_stop=early_stop), by_sample(*texts), max_tokens=20)
        return response.outputs[0].details["votes"]

    cut = "Step 1: " + "z" * 40
    assert votes(cut, cut, "It is 7") == {"7": 1}
    assert votes(cut, r"\boxed{7} " + cut, cut) == {"7": 1}
    assert votes(cut, cut, "No idea") == {"1": 2}


def test_with_no_answer_at_all_the_first_sample_stands():
    (output,) = solve(MajorityVote(n=2), by_sample("no idea", "pass")).outputs
    assert (output.text, output.details["answer"]) == ("no idea", None)


def test_unfinished_reasoning_has_no_vote():
    assert solve(MajorityVote(n=3), by_sample("<think>maybe 9", "<think>9", "<think>9?</think>4")).text == "4"


def test_votes_may_be_weighed():
    samples = [("1", -2.0)], [("1", -2.0)], [("2", -0.5)]
    details = solve(MajorityVote(n=3, score="likelihood"), by_sample(*samples)).outputs[0].details
    assert details["votes"] == pytest.approx({"1": 2 * math.exp(-2), "2": math.exp(-0.5)})
    assert details["answer"] == "2"
    with pytest.raises(InvalidRequestError, match="from 0 to 1 with early_stop"):
        solve(MajorityVote(n=3, score=lambda request, text: 2, early_stop=True), by_sample(*samples))


def test_an_early_stop_picks_the_same_sample_with_fewer_tokens():
    whole, early = (
        solve(MajorityVote(n=16, early_stop=stop), by_sample(*"1222222222223333")) for stop in (False, True)
    )
    assert whole.outputs[0].details["sample"] == early.outputs[0].details["sample"] == 1
    assert (whole.usage.completion_tokens, early.usage.completion_tokens) == (32, 20)


@given(
    st.lists(
        st.tuples(st.sampled_from([None, "a", "b", "c"]), st.sampled_from([0, 0.25, 1, 1, 1])), min_size=1, max_size=12
    )
)
def test_no_later_samples_could_change_a_settled_winner(votes):
    def winner(count):
        cast = [(answer, weight) for answer, weight in votes[:count] if answer]
        return max((each for each, _ in cast), key=lambda each: sum(w for a, w in cast if a == each), default=None)

    count = 0
    while more := ballots_needed([Ballot(None, *vote) for vote in votes[:count]], len(votes)):
        count += more
    assert count <= len(votes)
    assert winner(count) == winner(len(votes))


async def longer(request, text):
    return len(text)


@pytest.mark.parametrize(
    ("arguments", "roles", "best"),
    [
        ({}, {}, "b"),
        ({"score": longer}, {}, "ccc"),
        ({"score": "reward"}, {"reward": lambda _, text: text == "aa"}, "aa"),
    ],
    ids=["likelihood", "function", "reward"],
)
def test_best_of_n_takes_the_best(arguments, roles, best):
    engine = by_sample([("aa", -3.0)], [("b", -0.1)], [("ccc", -1.0)], [("ddd", -1.0)])
    response = solve(BestOfN(n=4, **arguments), {"generation": engine, **roles})
    assert (response.text, response.choices[0].logprobs) == (best, None)


@pytest.mark.parametrize("score", [math.nan, None, "5"])
def test_a_score_that_is_no_number_fails(score):
    with pytest.raises(EngineError, match="a score must be a number"):
        solve(BestOfN(n=1, score=lambda request, text: score), by_sample("a"))


def test_a_judge_on_another_engine_rates_by_its_share_of_yes():
    class Judge(ScriptedEngine):
        def start(self, generations):
            for generation in generations:
                yes = 0.6 if "Nile" in generation.request.prompt_text else 0.1
                generation.emit(0, Token(yes_id, 0, [(yes_id, math.log(yes)), (no_id, math.log(0.2)), (50, -2)]))

    tokenizer = ScriptedEngine().model_text.tokenizer
    tokenizer.add_tokens(["Yes", " no"])
    yes_id, no_id = tokenizer.convert_tokens_to_ids(["Yes", " no"])
    workers = {"generation": by_sample("Alps {question}", "Nile"), "judge": Judge(tokenizer=tokenizer)}
    response = solve(BestOfN(n=2, score="judge"), workers, InferRequest(prompt_token_ids=tokenizer.encode("River?")))
    assert response.outputs[0].details == {"sample": 1, "scores": pytest.approx([1 / 3, 0.75])}
    asked = next(step.task.request for step in response.task_collections["trace"] if step.task.role == "judge")
    assert asked.startswith("Question:\nRiver?\n\nAnswer:\nAlps {question}\n")
    assert response.task_collections["tokens"]["by_role"]["judge"]["completion_tokens"] == 2


def test_controllers_nest_and_no_two_samples_share_a_seed():
    engine = AnsweringEngine(lambda request: str(request.config.seed))
    response = solve(MajorityVote(n=3, sampler=BestOfN(n=4, score=lambda _, text: int(text))), engine)
    seeds = [step.task.config.seed for step in response.task_collections["trace"] if step.task.role == "generation"]
    assert len(set(seeds)) == 12
    assert list(response.outputs[0].details["votes"]) == [str(max(seeds[at : at + 4])) for at in (0, 4, 8)]


@pytest.mark.parametrize("overshoot", ["", "and on 9"])
def test_a_weak_sample_is_cancelled_and_counted_up_to_where_it_weakened(overshoot):
    engine = by_sample([("is 1", -0.5)], [("is 9", -0.9)], None, [("is 2", -0.1)], [("9", -3.0)])
    with ScaffoldingLlm(ConfidenceVote(n=5, warmup=2, window=3), engine) as llm:
        result = llm.generate_async("Hi", SEEDED)
        wait_until(lambda: len(engine.generations) == 5)
        (weak,) = (each for each in engine.generations if sample_number(each.request) == 2)
        engine.answer(weak, [("so 9", -0.1), ("x", -3.0), (overshoot, -0.1)], ends=False)
        (output,) = result.result().outputs
    assert weak.done
    assert output.details["votes"] == pytest.approx({"1": math.exp(-0.5), "2": math.exp(-0.1)})
    trace = result.task_collections["trace"]
    assert [step.completion_tokens for step in trace] == [5, 5, 5, 5, 2]
    assert (trace[2].result.text, trace[2].result.cancelled) == ("so 9x", True)
    assert len({step.prompt_tokens for step in trace}) == 1


def tree_engine(tree):
    """Continues what has been written with one of its branches, in turn."""
    branches = {written: iter(options * 8) for written, options in tree.items()}
    engine = AnsweringEngine(lambda request: next(branches[engine.detokenize(request.prompt_token_ids)[1:]]))
    return engine


@pytest.mark.parametrize(("beams", "best"), [(1, "5;6"), (2, "4;8;9")])
def test_a_wider_step_search_finds_the_better_ending(beams, best):
    engine = tree_engine({"": ["5;x", "4;x", "1;x"], "5;": ["6", "2"], "4;": ["8;x", "3"], "4;8;": ["9", "0"]})
    search = StepBeamSearch(beams=beams, n=3, separator=";", score=lambda _, text: int(text.rstrip(";")[-1]))
    response = solve(search, engine, InferRequest(prompt="Q"), logprobs=True)
    (choice,) = response.choices
    assert (response.text, choice.finish_reason) == (best, "stop")
    assert engine.detokenize(choice.token_ids, skip_special_tokens=True) == best
    assert [entry.token_id for entry in choice.logprobs.content] == choice.token_ids
    assert choice.details["scores"] == [int(each) for each in best.split(";")]


def test_steps_keep_a_token_that_runs_past_the_separator_and_share_one_budget():
    engine = AnsweringEngine(lambda request: " Thursday")
    (output,) = solve(StepBeamSearch(beams=1, n=1, separator="hur"), engine, max_tokens=3).outputs
    assert (output.text, output.finish_reason, len(output.token_ids)) == (" Thursday" * 3, "length", 3)
    assert solve(StepBeamSearch(separator="hur", max_steps=2), engine).text == " Thursday" * 2
    with pytest.raises(UnsupportedError, match="cannot be combined with min_tokens"):
        solve(StepBeamSearch(), engine, min_tokens=2)


TOOL_TEMPLATE = (
    "{% if tools %}<tool_call>{% for tool in tools %}{{ tool.function.name }} {% endfor %}</tool_call>{% endif %}"
    "{% for message in messages %}|{{ message.content }}"
    "{% for call in message.tool_calls or [] %}[{{ call.function.name }}]{% endfor %}{% endfor %}>"
)


def divide(a: int, b: int):
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return {"quotient": a // b}


def calling(*turns):
    def written(turn):
        return "".join(
            f"<tool_call>{json.dumps({'name': name, 'arguments': given})}</tool_call>" for name, given in turn
        )

    replies = iter(turn if isinstance(turn, str) else written(turn) for turn in turns)
    return AnsweringEngine(lambda request: next(replies), chat_template=TOOL_TEMPLATE)


def tool_replies(response):
    return [turn["content"] for turn in response.outputs[0].details["messages"] if turn["role"] == "tool"]


def test_the_tool_loop_runs_each_call_and_shows_the_model_the_results():
    engine = calling([("divide", {"a": 6, "b": "3"}), ("divide", {"a": 8, "b": 2})], "2 and 4")
    response = solve(ToolLoop(tools=[divide]), engine)
    assert (response.text, response.choices[0].finish_reason) == ("2 and 4", "stop")
    assert engine.generations[1].request.prompt_text.endswith('|Hi|[divide][divide]|{"quotient":2}|{"quotient":4}>')


@pytest.mark.parametrize(
    ("arguments", "told"), [({"a": 1}, "missing a required argument: 'b'"), ({"a": 1, "b": "x"}, "valid integer")]
)
def test_the_model_is_told_of_its_own_mistakes(arguments, told):
    (reply,) = tool_replies(solve(ToolLoop(tools=[divide]), calling([("divide", arguments)], "Sorry")))
    assert reply.startswith("Error: bad arguments for divide") and told in reply


def test_a_failing_tool_raises_unless_the_model_is_to_be_told():
    turns = [("divide", {"a": 1, "b": 0})], "Cannot"
    with pytest.raises(EngineError, match="a call task of tool-loop failed: ZeroDivisionError"):
        solve(ToolLoop(tools=[divide]), calling(*turns))
    assert "ZeroDivisionError" in tool_replies(solve(ToolLoop(tools=[divide], on_error="tell"), calling(*turns)))[0]


def test_after_the_last_round_the_model_must_answer():
    call = [("divide", {"a": 1, "b": 1})]
    engine = calling(call, call, "1")
    assert solve(ToolLoop(tools=[divide], max_rounds=2), engine).text == "1"
    assert [each.request.source.tool_choice for each in engine.generations] == ["auto", "auto", "none"]


def test_a_call_of_the_callers_own_tool_is_returned():
    request = InferRequest([{"role": "user", "content": "Hi"}], tools=[{"name": "ping"}])
    (choice,) = solve(ToolLoop(tools=[divide]), calling([("ping", {})]), request).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "ping")
