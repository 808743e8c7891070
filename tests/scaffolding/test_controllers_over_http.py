"""A controller in front of our server, and one behind it."""

import contextlib
import statistics
import threading

import httpx2
import pytest
from checks import wait_until
from scripted import ScriptedEngine

from framework import load_engine
from framework_scaffolding import ScaffoldingLlm
from framework_server import create_app

uvicorn = pytest.importorskip("uvicorn")
CONFIG = {"seed": 11, "max_tokens": 16, "temperature": 1}
SPECS = [
    "majority-vote:n=5,pattern=[a-f],early_stop=true",
    "best-of-n:n=3",
    "confidence-vote:n=5,warmup=2,window=3,pattern=[a-z]",
    "step-beam-search:n=2,separator=e",
]


@contextlib.contextmanager
def served(engine):
    server = uvicorn.Server(uvicorn.Config(create_app(engine), host="127.0.0.1", port=0, log_config=None))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def engines(folder):
    with (
        load_engine(folder, "native", threads=1) as local,
        served(local) as url,
        load_engine(folder, "vllm", base_url=url) as remote,
    ):
        yield local, remote


@pytest.mark.parametrize("spec", SPECS)
def test_a_controller_answers_alike_in_process_and_through_the_server(engines, spec):
    with ScaffoldingLlm(spec, engines[0]) as near, ScaffoldingLlm(spec, engines[1]) as far:
        expected, response = near.generate("Hi", CONFIG), far.generate("Hi", CONFIG)
    assert response.choices == expected.choices
    assert response.task_collections["tokens"] == expected.task_collections["tokens"]


def test_beams_and_best_of_run_above_a_server(engines):
    local, remote = (engine.infer(["Hi"], {"num_beams": 3, "max_tokens": 5})[0] for engine in engines)
    assert remote.choices == local.choices
    best, samples = engines[1].infer(
        ["Hi"] * 2, [CONFIG | {"best_of": 3}, CONFIG | {"n": 3, "logprobs": True}], use_tqdm=False
    )
    likeliest = max(samples.choices, key=lambda each: statistics.mean(t.logprob for t in each.logprobs.content))
    assert best.choices[0].token_ids == likeliest.token_ids


def test_a_served_controller_answers_as_it_does_in_process(engines):
    body = {"messages": [{"role": "user", "content": "Hi"}], **CONFIG}
    with ScaffoldingLlm(SPECS[0], engines[0]) as llm, served(llm) as url:
        expected = llm.generate("Hi", CONFIG)
        reply = httpx2.post(f"{url}/v1/chat/completions", json=body, trust_env=False).json()
        with load_engine(llm.info.model, base_url=url, tokenizer=False) as client:
            streamed = "".join(chunk.text for chunk in client.submit("Hi", CONFIG))
    assert reply["choices"][0]["message"]["content"] == streamed == expected.text
    assert reply["usage"]["completion_tokens"] == expected.usage.completion_tokens > len(expected.choices[0].token_ids)


def test_a_cancel_reaches_through_the_server_to_every_sample():
    engine = ScriptedEngine()
    with (
        ScaffoldingLlm("majority-vote:n=3", engine) as behind,
        served(behind) as url,
        load_engine("script", base_url=url, tokenizer=False) as client,
        ScaffoldingLlm("majority-vote:n=2", client) as before,
    ):
        result = before.generate_async("Hi")
        wait_until(lambda: engine.stats().running == 6)
        result.cancel()
        wait_until(lambda: engine.stats().running == 0)
