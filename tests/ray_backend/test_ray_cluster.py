"""Two nodes on loopback. One file, so that one cluster serves every test."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pydantic
import pytest
import tiny
import torch

from framework import (
    EngineError,
    InferError,
    InferRequest,
    InvalidRequestError,
    LoadError,
    UnsupportedError,
    load_engine,
    run_batch,
)
from framework.testing import check_engine

ray = pytest.importorskip("ray")

SAMPLED = {"max_tokens": 6, "seed": 3, "top_logprobs": 2}


@pytest.fixture(scope="module")
def surroundings():
    """Ray's files and token are the tests' own, and its workers find the toy backends."""
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        (metadata := Path(folder, "toys-1.dist-info")).mkdir()
        (metadata / "METADATA").write_text("Name: toys\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[framework_infer]\ntoys = ray_toys\n")
        patch.setenv("PYTHONPATH", os.pathsep.join([folder, str(Path(tiny.__file__).parent)]))
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="module")
def cluster(surroundings):
    from ray.cluster_utils import Cluster

    from framework_ray.session import this_machine_only

    node = {"num_cpus": 1, "resources": {"TPU": 0}, "include_log_monitor": False}
    with this_machine_only():
        cluster = Cluster()
        try:
            cluster.add_node(**node, include_dashboard=False, no_monitor=True)
            cluster.add_node(**node)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(scope="module")
def replicated(cluster, folder):
    with load_engine(folder, "ray", address=cluster.address, dtype="float32", threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(folder):
    with load_engine(folder, "native", dtype="float32", threads=1) as engine:
        yield engine


@pytest.fixture
def toy(cluster, tmp_path):
    with contextlib.ExitStack() as stack:
        usual = {"address": cluster.address, "inner_backend": "speller", "replicas": 1}
        yield lambda **options: stack.enter_context(load_engine(tmp_path, "ray", **usual | options))


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def replicas(engine):
    return engine.stats().replicas


def kill(replica):
    os.kill(replica["pid"], signal.SIGKILL)


def answer(response):
    return response.model_dump(
        include={"choices", "prompt_token_ids", "prompt_logprobs", "config", "request_id", "weight_version"}
    )


def test_each_node_gets_a_replica(replicated):
    assert len({replica["node"] for replica in replicas(replicated)}) == 2
    info = replicated.info
    assert (info.backend, info.inner_backend, info.replicas, info.dtype) == ("ray", "native", 2, "float32")


def test_the_conformance_kit_passes(replicated):
    report = check_engine(replicated)
    assert report.ok, str(report)


def test_every_feature_gives_what_one_engine_gives(replicated, alone):
    class Verdict(pydantic.BaseModel):
        ok: bool

    configs = [
        {"n": 3, "stop": ["e"], "prompt_logprobs": 1},
        {"json_schema": Verdict, "max_tokens": 60},
        {"choices": ["yes", "no"]},
        {"logits_processors": [lambda written, scores: scores * torch.arange(len(scores))]},
        {"num_beams": 2, "top_logprobs": 0},
        {"best_of": 3},
    ]
    requests, configs = [InferRequest(prompt="good", id=7)] * len(configs), [SAMPLED | each for each in configs]
    ours, theirs = (engine.infer(requests, configs, use_tqdm=False) for engine in (replicated, alone))
    assert list(map(answer, ours)) == list(map(answer, theirs))
    assert isinstance(ours[1].parsed, Verdict)
    pairs = [("good", " night"), ("good", " river"), ([{"role": "user", "content": "Hi"}], [5, 6])]
    assert replicated.score(pairs, temperature=0.5, top_logprobs=2) == alone.score(
        pairs, temperature=0.5, top_logprobs=2
    )


def test_bad_requests_are_refused_before_any_is_sent(replicated):
    lock = threading.Lock()
    with pytest.raises(UnsupportedError, match=r"request 1: .*cannot be sent"):
        replicated.infer(["a", "b"], [{}, {"logits_processors": [lambda written, scores: lock and scores]}])
    with pytest.raises(InvalidRequestError, match="regex"):
        replicated.submit("a", {"regex": "("})


def test_a_prefix_stays_with_its_replica_until_the_cache_is_flushed(replicated):
    def cached(seeds, tail):
        requests = [{"prompt_token_ids": [*tiny.random_ids(192, seed), tail]} for seed in seeds]
        responses = replicated.infer(requests, {"max_tokens": 1}, use_tqdm=False)
        return [response.usage.prompt_tokens_details.cached_tokens for response in responses]

    assert cached([1, 2, 3, 4], 5) == [0] * 4
    assert cached([4, 2, 3, 1], 6) == [192] * 4
    replicated.flush_cache()
    assert cached([1, 2, 3, 4], 7) == [0] * 4


def assert_both_replicas_equal(replicated, alone):
    """Prompts too short to share a block go to the replicas in turn."""
    requests = [{"prompt": "good", "adapter": name} for name in (None, None, "tuned", "tuned")]
    ours, theirs = (engine.infer(requests, [SAMPLED] * 4, use_tqdm=False) for engine in (replicated, alone))
    assert list(map(answer, ours)) == list(map(answer, theirs)) and answer(ours[0]) != answer(ours[2])
    assert (replicated.adapters, replicated.weight_version) == (alone.adapters, alone.weight_version)


def change_weights_and_adapters(replicated, alone, model, tmp_path):
    tiny.random_adapter(tmp_path / "adapter", model)
    trained = tiny.save(tmp_path / "trained", tiny.random_model(initializer_range=0.1))
    norm = {"model.norm.weight": model.model.norm.weight * 2}
    early = replicated.submit("Hi", {"max_tokens": 200, "ignore_eos": True})
    for engine in (replicated, alone):
        engine.update_weights(model)
        engine.update_weights(trained)
        assert engine.update_weights(norm) == 3
        for name in ("tuned", "dropped"):
            engine.load_adapter(name, tmp_path / "adapter")
        engine.unload_adapter("dropped")
    assert early.finished and early.result().weight_version == 0
    with pytest.raises(InferError, match="but the model"):
        replicated.update_weights({"model.norm.weight": torch.zeros(3)})
    with pytest.raises(InvalidRequestError, match="unknown adapter 'dropped'"):
        replicated.submit({"prompt": "a", "adapter": "dropped"})
    norm["model.norm.weight"].detach().zero_()  # a restarted replica needs none of them
    shutil.rmtree(trained)
    shutil.rmtree(tmp_path / "adapter")
    replicated.sleep()
    assert all("asleep" in str(error) for error in replicated.infer(["a", "b"], return_exceptions=True))
    replicated.wake()


def test_a_job_that_loses_a_replica_gives_one_engines_responses(replicated, alone, model, tmp_path, caplog):
    """It also takes in the changes that the restarted replica must catch up with, since a restart is slow."""
    change_weights_and_adapters(replicated, alone, model, tmp_path)
    assert_both_replicas_equal(replicated, alone)
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps(f"Question {number}") + "\n" for number in range(60)))
    output, spared, killed = tmp_path / "ray.jsonl", os.getpid(), tmp_path / "killed"

    def kill_one_replica_in_mid_answer(written, scores):
        if len(written) == 20 and os.getpid() != spared and output.exists() and output.stat().st_size:
            with contextlib.suppress(FileExistsError):
                killed.mkdir()
                os.kill(os.getpid(), signal.SIGKILL)
        return scores

    config = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "logits_processors": [kill_one_replica_in_mid_answer]}
    run_batch(replicated, source, output, config, max_in_flight=12)
    run_batch(alone, source, tmp_path / "alone.jsonl", config)
    assert output.read_bytes() == (tmp_path / "alone.jsonl").read_bytes()
    assert "a replica died" in caplog.text and "its 0 requests" not in caplog.text
    assert run_batch(alone, source, output, config, assume_same_engine=True).resumed == 60  # all else is equal
    until(lambda: len(replicas(replicated)) == 2)
    assert_both_replicas_equal(replicated, alone)


def test_replicas_pause_and_take_new_weights_in_flight(replicated, alone, model, tmp_path):
    version, arrived, may_pass = replicated.weight_version, tmp_path / "arrived", tmp_path / "go"

    def wait_at_the_third(written, scores):
        if len(written) >= 2 and not may_pass.exists():
            arrived.touch()
            time.sleep(0.05)

    config = {"max_tokens": 300, "ignore_eos": True, "logprobs": True, "logits_processors": [wait_at_the_third]}
    running = replicated.submit("Hi", config)
    until(arrived.exists)
    replicated.pause()
    may_pass.touch()
    late = replicated.submit("Hi", {"max_tokens": 1})
    with pytest.raises(InvalidRequestError, match="paused"):
        replicated.sleep()
    for engine in (replicated, alone):
        engine.update_weights(tiny.nudged(model, 9), running="recompute")
    assert replicated.is_paused and not late.finished
    replicated.resume()
    (choice,) = running.result(60).choices
    first = choice.weight_versions.index(version + 1)
    assert set(choice.weight_versions[:first]) == {version} and late.result(60).weight_version == version + 1
    scored = alone.score([({"prompt_token_ids": running.result().prompt_token_ids}, choice.token_ids)])[0].tokens
    assert [each.logprob for each in scored[first:]] == [each.logprob for each in choice.logprobs.content[first:]]

    adapted = tiny.random_adapter(tmp_path / "adapter", model)
    for engine in (replicated, alone):
        engine.load_adapter("in memory", adapted)
    assert replicated.adapters["in memory"] == alone.adapters["in memory"]


def test_a_stream_goes_on_where_its_replica_died_or_fails_if_it_cannot(toy, tmp_path):
    engine = toy(replicas=2)
    assert {path.read_text() for path in tmp_path.glob("*.dtype")} == {engine.info.dtype}
    steady, fickle, unread = engine.submit("ab_cd", {"n": 2}), engine.submit("?_"), engine.submit("?_")
    stream, other = iter(steady), iter(fickle)
    chunks, before = [next(stream) for _ in range(4)], replicas(engine)
    next(other)
    for replica in before:
        kill(replica)
    (tmp_path / "go").touch()
    chunks += stream
    for index in range(2):
        assert "".join(chunk.text for chunk in chunks if chunk.choices[0].index == index) == "ab_cd"
    assert [chunk.usage for chunk in chunks] == [None] * (len(chunks) - 1) + [steady.result().usage]
    assert {chunk.id for chunk in chunks} == {steady.result().id}
    with pytest.raises(EngineError, match="did not repeat"):
        list(other)
    assert int(unread.result().text[:-1]) not in [replica["pid"] for replica in before]
    until(lambda: len(replicas(engine)) == 2)
    assert {path.read_text() for path in tmp_path.glob("*.dtype")} == {engine.info.dtype}


def test_a_cancel_reaches_the_replica_and_frees_its_place(toy, tmp_path, monkeypatch):
    engine = toy(requests_per_replica=1)
    held, queued, last = engine.submit("_"), engine.submit("_"), engine.submit("ok")
    until(lambda: engine.stats().running)
    assert (engine.stats().running, engine.stats().waiting) == (1, 2)
    assert queued.cancel() and held.cancel()
    assert last.result().text == "ok"
    until(lambda: not engine.stats().running)

    monkeypatch.setattr("framework_ray.pool.MAX_REPLICAS_LOST", 1)
    monkeypatch.setattr("framework_ray.pool.MAX_FAILED_STARTS", 1)
    (tmp_path / "broken").touch()
    deadly, waiting = engine.submit("!"), engine.submit("ok")
    with pytest.raises(EngineError, match="died while they had this request"):
        deadly.result()
    for call in (waiting.result, engine.stats):
        with pytest.raises(EngineError, match="none can be started: the model is broken"):
            call()


def test_a_backend_with_only_the_two_methods_can_be_replicated(toy):
    engine = toy(inner_backend="echo")
    assert [chunk.text for chunk in engine.submit("Hi", {"seed": 4})] == ["Hi|4"]
    with pytest.raises(UnsupportedError, match="cannot flush its cache"):
        engine.flush_cache()


def test_a_load_that_fails_says_why_and_leaves_the_users_ray_as_it_was(toy):
    def living():
        return [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]

    before = len(living())
    with pytest.raises(LoadError, match="unexpected keyword argument 'colour'"):
        toy(colour="red")
    with pytest.raises(LoadError, match="no room for a replica with 1 GPUs"):
        toy(gpus_per_replica=1, placement_timeout=0.2)
    with pytest.raises(InvalidRequestError, match="connected to the Ray at"):
        toy(address="127.0.0.1:1")
    until(lambda: len(living()) <= before)
    assert ray.is_initialized() and ray.cluster_resources()["CPU"] == 2


LOCAL = """
import contextlib, signal, sys, time, psutil, ray
from concurrent.futures import ThreadPoolExecutor
from framework import load_engine

with ThreadPoolExecutor() as pool:  # a thread that ends
    engine = pool.submit(load_engine, sys.argv[1], "ray", inner_backend="speller").result()
assert engine.infer(["Hi"])[0].text == "Hi" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
children = psutil.Process().children(recursive=True)
assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children)
sockets = [each for process in [psutil.Process(), *children] for each in process.net_connections()]
hosts = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
assert hosts and hosts <= {"127.0.0.1", "::1"}, hosts
psutil.Process(engine.stats().replicas[0]["pid"]).kill()
assert engine.infer(["Hi"])[0].text == "Hi"
engine.close()
assert not ray.is_initialized()
for child in children:  # an orphan stays a zombie where nothing reaps it
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
"""


def test_a_local_ray_keeps_to_loopback_and_ends_with_the_engine(surroundings, tmp_path):
    plain = {name: value for name, value in os.environ.items() if name != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
    ended = subprocess.run(
        [sys.executable, "-c", LOCAL, tmp_path], env=plain, capture_output=True, text=True, timeout=300
    )
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (0, "", 1), ended.stderr
    assert ended.stderr.startswith("a replica died")
