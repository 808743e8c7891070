"""Results, failures and endings."""

import asyncio
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from answering import SEEDED, AnsweringEngine, by_sample, sample_number
from checks import wait_until
from scripted import ScriptedEngine
from toy import HostedEngine

from framework import (
    BatchError,
    EngineError,
    InferHandle,
    InvalidRequestError,
    RequestCancelledError,
    ResultTimeoutError,
)
from framework_scaffolding import BestOfN, Call, Generate, MajorityVote, ScaffoldingLlm


def test_a_result_is_a_handle_with_outputs_progress_and_an_account():
    engine = by_sample("1", "22", "22")
    with ScaffoldingLlm(MajorityVote(n=3), engine) as llm:
        result = llm.generate_async("Hi", SEEDED)

        async def follow():
            return [step async for step in result], await result, await result.aresult(5)

        steps, awaited, again = asyncio.run(follow())
        assert isinstance(result, InferHandle) and result.finished and not result.cancel()
        assert awaited is again is result.result()
        assert result.outputs[0].text == awaited.text == "22"
        assert list(result) == steps
    account = result.task_collections
    assert [step.result.text for step in account["trace"]] == ["1", "22", "22"]
    assert account["trace"] == sorted(steps, key=lambda step: step.path)
    counts = {"prompt_tokens": 3 * len(awaited.prompt_token_ids), "completion_tokens": 8}
    assert account["tokens"] == counts | {"by_role": {"generation": counts}}
    assert awaited.usage.model_dump(include=set(counts)) == counts
    assert account["timings"]["seconds"] >= max(step.seconds for step in steps) > 0


def test_the_order_of_arrival_changes_nothing():
    def run(order):
        engine = by_sample(*[None] * 4)
        with ScaffoldingLlm(MajorityVote(n=4), engine) as llm:
            result = llm.generate_async("Hi", SEEDED)
            wait_until(lambda: len(engine.generations) == 4)
            waiting, steps = {sample_number(each.request): each for each in engine.generations}, iter(result)
            for number in order:
                assert (result.finished, result.outputs) == (False, [])
                engine.answer(waiting[number], ["a 1", "b 2", "c 2", "d 1"][number])
                assert next(steps).path[1] == number
            return result.result().choices, result.result().usage, result.task_collections["trace"]

    assert run([0, 1, 2, 3]) == run([2, 1, 3, 0])


def leave_loop(result):
    for _ in result:
        break


def outlast(result):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(result, 0.01))


@pytest.mark.parametrize("end", [InferHandle.cancel, leave_loop, outlast])
def test_cancelling_stops_every_child(end):
    engine = AnsweringEngine(lambda request: "1" if request.config.seed == SEEDED["seed"] else None)
    with ScaffoldingLlm(MajorityVote(n=2, sampler=BestOfN(n=3)), engine) as llm:
        result = llm.generate_async("Hi", SEEDED)
        wait_until(lambda: len(engine.generations) == 6)
        with pytest.raises(ResultTimeoutError):
            result.result(0.01)
        wait_until(lambda: engine.stats().running == 5)
        end(result)
        with pytest.raises(RequestCancelledError):
            result.result()
        wait_until(lambda: llm.stats().running == llm.stats().controllers == 0)


@pytest.mark.parametrize("end", ["drop", "close"])
def test_dropping_the_result_or_closing_stops_every_child(end):
    engine = ScriptedEngine()
    with ScaffoldingLlm(MajorityVote(n=3), engine) as llm:
        result = llm.generate_async("Hi")
        wait_until(lambda: engine.stats().running == 3)
        if end == "drop":
            del result
        else:
            llm.close()
            with pytest.raises(EngineError, match="closed"):
                result.result()
        wait_until(lambda: engine.stats().running == 0)


def test_a_problem_past_its_timeout_is_stopped():
    engine = ScriptedEngine()
    with ScaffoldingLlm(MajorityVote(n=3), engine, timeout=0.05) as llm:
        with pytest.raises(ResultTimeoutError, match=r"majority-vote took over 0\.05 s"):
            llm.generate("Hi")
        wait_until(lambda: engine.stats().running == 0)


def test_a_failing_reward_model_raises_with_its_cause_and_stops_the_rest():
    engine, cause = by_sample("a", None, None), OSError("no reply")

    def reward(request, text):
        wait_until(lambda: engine.stats().running == 2)
        raise cause

    with ScaffoldingLlm(BestOfN(n=3, score="reward"), {"generation": engine, "reward": reward}) as llm:
        result = llm.generate_async("Hi", SEEDED)
        with pytest.raises(EngineError, match="a reward task of best-of-n failed: OSError: no reply") as caught:
            list(result)
    assert caught.value.__cause__ is result.task_collections["trace"][-1].error is cause
    wait_until(lambda: engine.stats().running == 0)


def test_a_controller_may_catch_a_failure():
    def retrying(request, config):
        try:
            return (yield Generate(request, config))
        except EngineError:
            return (yield Generate(request, config))

    with ScaffoldingLlm(retrying, by_sample(EngineError("NaN"), "fine")) as llm:
        assert llm.generate("Hi", SEEDED).text == "fine"


def test_one_failed_problem_leaves_the_others():
    engine = AnsweringEngine(lambda request: EngineError("NaN") if "bad" in request.prompt_text else "1")
    with (
        ScaffoldingLlm("majority-vote:n=2", engine) as llm,
        pytest.raises(BatchError, match="request 1: NaN") as caught,
    ):
        llm.generate(["good", "bad", "good"], use_tqdm=False)
    assert [caught.value.results[index].outputs[0].text for index in (0, 2)] == ["1", "1"]


def yielding(item):
    def controller(request, config):
        return (yield item)

    return controller


def endless(request, config):
    return (yield endless(request, config))


BROKEN = {
    "yields tasks or calls": yielding(MajorityVote()),
    "must return an Output or text": yielding(Call(int)),
    "unknown role 'jugde'": yielding(Generate("Hi", role="jugde")),
    "raised SystemExit": yielding(Call(sys.exit, 1)),
    "raised StopIteration": yielding(Call(next, iter(()))),
    "never yields": lambda request, config: "text",
    "nest more than 64": endless,
    "failed: RuntimeError: it raised SystemExit": lambda request, config: (sys.exit() for _ in "x"),
}


@pytest.mark.parametrize("says", BROKEN)
def test_a_broken_controller_fails_its_problem_and_no_more(says):
    with ScaffoldingLlm(BROKEN[says], ScriptedEngine("1")) as llm:
        for _ in range(2):
            with pytest.raises((InvalidRequestError, EngineError), match=says):
                llm.generate_async("Hi").result(30)


def test_only_so_many_problems_run_at_once_and_all_their_tasks_reach_the_engine():
    engine = ScriptedEngine()
    with ScaffoldingLlm(MajorityVote(n=3), engine, max_parallel_requests=2) as llm:
        results = [llm.generate_async(f"Problem {number}") for number in range(5)]
        wait_until(lambda: engine.stats().running == 6)
        assert (llm.stats().controllers, llm.stats().waiting) == (2, 3)
        results[0].cancel()
        wait_until(lambda: len(engine.generations) == 9)
        assert engine.stats().running == 6


def test_an_engine_with_only_the_two_methods_will_do():
    with ScaffoldingLlm(MajorityVote(n=3), HostedEngine(by_sample("1", "2", "2"))) as llm:
        response = llm.generate("Hi", SEEDED)
    assert (response.text, response.choices[0].token_ids, response.usage.completion_tokens) == ("2", None, 6)


def test_dropping_it_ends_its_threads_and_leaves_the_workers_open():
    before, engine = set(threading.enumerate()), ScriptedEngine("1")
    llm = ScaffoldingLlm(BestOfN(score=lambda request, text: 1), engine)
    response, alive = llm.generate("Hi"), weakref.ref(llm)
    del llm
    gc.collect()
    assert alive() is None
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert engine.infer(["Hi"])[0].text == response.text
    ScaffoldingLlm("plain", engine).shutdown(shutdown_workers=True)
    with pytest.raises(EngineError, match="closed"):
        engine.infer(["Hi"])


def test_new_weights_wait_for_the_problems_under_way():
    def two_turns(request, config):
        yield Generate(request, config)
        return (yield Generate(request, config))

    engine = AnsweringEngine(lambda request: "1" if len(engine.generations) > 1 else None)
    engine.update_weights = lambda weights: len(engine.generations)
    with ScaffoldingLlm(two_turns, engine) as llm, ThreadPoolExecutor(1) as pool:
        result = llm.generate_async("Hi")
        wait_until(lambda: engine.generations)
        update = pool.submit(llm.update_weights, {})
        with pytest.raises(TimeoutError):
            update.result(0.05)
        engine.answer(engine.generations[0], "1")
        assert (update.result(30), result.finished) == (2, True)
