"""Many clients, clients that leave, engines that fail, and the way out."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from checks import is_idle, one, wait_until
from prometheus_client.parser import text_string_to_metric_families
from scripted import ScriptedEngine

from framework import EngineError, load_engine
from framework.backend import Token
from framework_native.stepper import NativeStepper

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Hi"}]}


def _metrics(served):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name.removeprefix("framework_infer_"), *sample.labels.values()): sample.value for sample in samples}


def _health(served):
    reply = served.http.get("/health")
    return reply.status_code, reply.json()["status"]


class Gate:
    """Lets a native engine's steps through, one for each permit, until it is opened."""

    def __init__(self):
        self.permits, self.is_open, self.error = threading.Semaphore(0), False, None

    def open(self):
        self.is_open = True
        self.permits.release()


@pytest.fixture
def gated(folder, monkeypatch):
    gate, run = Gate(), NativeStepper.run

    def gated_run(self, step):
        if not gate.is_open:
            gate.permits.acquire()
        if gate.error:
            raise gate.error
        return run(self, step)

    monkeypatch.setattr(NativeStepper, "run", gated_run)
    with load_engine(folder, "native", threads=1, max_num_batched_tokens=32, max_num_seqs=4) as gate.engine:
        yield gate
        gate.open()


def test_128_streams_of_which_a_third_leave(serve, native):
    served = serve(native)
    chats = [[{"role": "user", "content": f"river {number} " * (1 + number % 5)}] for number in range(128)]
    configs = [
        {"max_tokens": 24 if n % 3 else 400, "seed": n, "ignore_eos": True, "logprobs": True} for n in range(128)
    ]

    async def read(client, number):
        body, entries = {"messages": chats[number], "stream": True, **configs[number]}, []
        async with client.stream("POST", CHAT, json=body) as reply:
            assert reply.status_code == 200
            async for line in reply.aiter_lines():
                if line.startswith("data: {") and (logprobs := json.loads(line[6:])["choices"][0]["logprobs"]):
                    entries += [(entry["token_id"], entry["logprob"]) for entry in logprobs["content"]]
                if number % 3 == 0 and len(entries) > number % 7:
                    break
        return entries

    async def read_all():
        limits = httpx2.Limits(max_connections=None)
        async with httpx2.AsyncClient(base_url=served.url, limits=limits, timeout=120, trust_env=False) as client:
            return await asyncio.gather(*(read(client, number) for number in range(128)))

    answers = asyncio.run(read_all())
    wait_until(lambda: is_idle(native) and not served.traffic.requests)
    for number, entries in enumerate(answers):
        assert len(entries) == (24 if number % 3 else number % 7 + 1)
        alone = one(native, chats[number], **configs[number] | {"max_tokens": len(entries)})
        assert entries == [(entry.token_id, entry.logprob) for entry in alone.choices[0].logprobs.content]
    counts = {key[-1]: value for key, value in _metrics(served).items() if key[0] == "requests_total"}
    assert (counts.keys() - {"200", "499"}, sum(counts.values())) == (set(), 128)


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["queued", "in prefill", "writing"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [5] * 80, "ignore_eos": True, "n": 4}),
        ("/v1/completions", {"prompt": [[5] * 80, [6]], "ignore_eos": True, "stream": True}),
        ("/v1/responses", {"input": "a" * 60, "ignore_eos": True, "stream": True}),
        ("/generate", {"input_ids": [5] * 80, "sampling_params": {"ignore_eos": True}}),
    ],
    ids=["whole", "stream", "responses", "sglang"],
)
def test_a_client_that_leaves_frees_its_blocks(serve, gated, path, body, steps):
    served, engine = serve(gated.engine), gated.engine
    with served.open(path, **body):
        wait_until(lambda: not is_idle(engine))
        for _ in range(steps):
            gated.permits.release()
        wait_until(lambda: engine.stats().steps == steps)
    wait_until(lambda: not served.traffic.requests)
    gated.permits.release()  # for the step that had begun
    wait_until(lambda: is_idle(engine))


def test_health_fails_while_the_engine_is_frozen_and_the_deadline_fires(serve, gated):
    served = serve(gated.engine, stall_timeout=0.1, request_timeout=0.3)
    assert _health(served) == (200, "ok")
    assert "--request-timeout" in served.refusal(CHAT, 504, **ASK)
    wait_until(lambda: _health(served) == (503, "stuck"))
    assert _metrics(served)["healthy",] == 0
    gated.open()
    wait_until(lambda: _health(served) == (200, "ok"))


def test_health_passes_while_the_engine_is_merely_slow(serve, gated):
    served = serve(gated.engine, stall_timeout=0.5)
    with served.open(CHAT, **ASK, ignore_eos=True, n=8):
        for steps in range(1, 9):
            time.sleep(0.1)  # longer than the timeout in all
            gated.permits.release()
            wait_until(lambda steps=steps: gated.engine.stats().steps == steps)
            assert _health(served) == (200, "ok")


def test_a_dead_engine_fails_its_callers_and_its_health(serve, gated):
    served, gated.error = serve(gated.engine), RuntimeError("the kernel broke")
    gated.open()
    assert "the kernel broke" in served.refusal(CHAT, 500, **ASK)
    assert "the kernel broke" in served.refusal("/generate_stream", 424, inputs="a")
    assert served.http.get("/health").json() == {"status": "dead"}


def test_an_engine_that_counts_no_steps_is_probed(serve):
    served = serve(engine := ScriptedEngine(), stall_timeout=0.1)
    with served.open(CHAT, **ASK):
        wait_until(lambda: _health(served) == (503, "stuck"))
        asked, probe = engine.generations
        engine.script = [70]
        probe.emit(0, Token(70))
        wait_until(lambda: _health(served) == (200, "ok"))
        assert not asked.done


@pytest.mark.parametrize("path", [CHAT, "/generate_stream"])
def test_a_failure_in_mid_stream_is_the_last_event(serve, path):
    served, body = serve(engine := ScriptedEngine([70])), ASK if path == CHAT else {"inputs": "a"}
    with served.http.stream("POST", path, json={**body, "stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        engine.generations[0].fail(EngineError("the logits were NaN"))
        assert "NaN" in str(json.loads([line for line in lines if line][-1][6:])["error"])
    assert _health(served) == (200, "ok")


def test_a_shutdown_lets_requests_finish_and_then_ends_the_rest(serve):
    served = serve(engine := ScriptedEngine(), drain_seconds=2)
    with ThreadPoolExecutor() as pool:
        quick = pool.submit(served.post, CHAT, **ASK, max_tokens=1)
        wait_until(lambda: engine.generations)
        endless = pool.submit(served.refusal, CHAT, 503, **ASK)
        wait_until(lambda: len(engine.generations) == 2)
        served.server.should_exit = True
        wait_until(lambda: not served.server.servers[0].is_serving())
        engine.generations[0].emit(0, Token(70))
    assert quick.result()["choices"][0]["finish_reason"] == "length"
    assert endless.result() == "the server is shutting down"
    assert engine.generations[1].done


def test_metrics_count_requests_and_tokens(serve):
    served = serve(ScriptedEngine("ok"))
    served.post("/v1/completions", prompt="abcd")
    served.events("/v1/completions", prompt="abcd", stream=True)
    served.refusal(CHAT)
    wait_until(lambda: not served.traffic.requests)
    metrics = _metrics(served)
    assert (metrics["requests_total", "/v1/completions", "200"], metrics["requests_total", CHAT, "400"]) == (2, 1)
    assert (metrics["prompt_tokens_total",], metrics["completion_tokens_total",]) == (8, 6)
    assert (metrics["time_to_first_token_seconds_count",], metrics["engine_running",]) == (1, 0)
