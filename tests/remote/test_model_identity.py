"""The model that answers is the one that was asked for, at load and after."""

import shutil

import pytest
from checks import one
from mock_openai import CHAT, whole
from mock_server import Reply
from mock_sglang import MockSGLang
from mock_tgi import MockTGI
from mock_vllm import MockVLLM

from framework import AccessError, EngineError, InferRequest, LoadError, UnsupportedError, load_engine
from framework_remote import model_names, transport

MOCKS = {"vllm": MockVLLM, "openai": MockVLLM, "sglang": MockSGLang, "tgi": MockTGI}


@pytest.fixture(scope="module")
def runs(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return [shutil.copytree(folder, root / name / "final") for name in ("run1", "run2")]


def answer(engine, request="Hi"):
    return engine.infer([request], {"max_tokens": 2}, return_exceptions=True)[0]


@pytest.mark.parametrize("backend", MOCKS)
def test_another_run_with_the_same_base_name_is_refused(runs, keep, backend):
    url = keep(MOCKS[backend](runs[1])).url
    with pytest.raises(LoadError, match=r"run1.final' was asked for.*run2.final"):
        load_engine(runs[0], backend, base_url=url)
    assert one(keep(load_engine(f"{runs[1]}/", backend, base_url=url)), "Hi", max_tokens=2).model == f"{runs[1]}/"


@pytest.mark.parametrize(
    ("asked", "served", "is_same"),
    [
        ("run1/final", "/ckpt/run1/final/", True),
        ("run1/final", "C:\\ckpt\\run1\\final", True),
        ("final", "/ckpt/run2/final", True),
        ("Org/Name-7B", "/cache/models--Org--Name-7B/snapshots/abc", True),
        ("Org/Name-7B", "/models/Name-7B", True),
        ("Org/Name-7B", "/models/name-7b.Q4_K_M-00001-of-00002.gguf", True),
        ("Org/Name-7B", "quantiser/Name-7B-GGUF:Q8_0", True),
        ("Name-7B", "Name-7B-f16.gguf", True),
        ("run1/final", "run2/final", False),
        ("run1/final", "/ckpt/run2/final", False),
        ("run1/final", "/ckpt/run2/final.gguf", False),
        ("run1/final", "final", False),
        ("/a/run1/final", "/b/run1/final", False),
        ("Org/Name-7B", "Other/Name-7B", False),
        ("Org/Name-7B", "/cache/models--Other--Name-7B/snapshots/abc", False),
        ("Org/Name-7B", "Name-7B-Instruct-Q4_0.gguf", False),
        ("Name-7B-f16.gguf", "Name-7B-Q2_K.gguf", False),
        ("llama", "qwen", False),
    ],
)
def test_names(monkeypatch, asked, served, is_same):
    def hub(name, _):
        if not name.startswith("Org/"):
            raise LoadError("no such repository")

    monkeypatch.setattr(model_names, "Checkpoint", hub)
    if is_same:
        model_names.require_model(asked, served, served)
    else:
        with pytest.raises(LoadError, match="was asked for"):
            model_names.require_model(asked, served, served)


def test_a_gguf_file_counts_only_in_or_beside_its_folder(tmp_path):
    for name in ("run1/final/model.gguf", "run1/final-f16.gguf", "run2/final-f16.gguf"):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        assert model_names.is_same_model(str(tmp_path / "run1/final"), str(file)) == name.startswith("run1")


def test_a_name_that_fits_two_models_is_refused():
    with pytest.raises(LoadError, match="could be the server's 'a' or 'b'"):
        model_names.pick_model("final", [("a", "run1/final"), ("b", "run2/final")])


def test_servers_with_one_name_and_two_checkpoints_fail_the_load(runs, keep):
    with pytest.raises(LoadError, match="its checkpoint is"):
        load_engine("served", base_url=[keep(MockVLLM(each)).url for each in runs])


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_restart_between_requests_is_noticed(runs, keep, backend):
    server = keep(MOCKS[backend](runs[0]))
    engine = keep(load_engine(runs[0], backend, base_url=server.url))
    expected = answer(engine).usage.prompt_tokens
    server.close()
    with MOCKS[backend](runs[1], port=server.port):
        for error in engine.infer(["Hi"] * 3, {"max_tokens": 1}, use_tqdm=False, return_exceptions=True):
            assert type(error) is LoadError and "does not run the model" in str(error)
    keep(MOCKS[backend](runs[0], port=server.port))
    assert answer(engine).usage.prompt_tokens == expected


def test_a_swap_on_an_open_connection_is_noticed_in_time_or_after_a_failure(runs, keep, monkeypatch):
    server = keep(MockTGI(runs[0]))
    engine = keep(load_engine(runs[0], "tgi", base_url=server.url))
    monkeypatch.setattr(transport, "RECHECK_SECONDS", 1e6)
    for _ in range(4):
        answer(engine)
    assert len(server.bodies("/info")) == 2  # at load, and for the first connection

    server.name, server.routes["/generate"] = str(runs[1]), lambda _: Reply(b"Bad Gateway", 502)
    assert type(answer(engine)) is LoadError and len(server.bodies("/generate")) == 5
    server.name, server.routes = str(runs[0]), {}
    assert answer(engine).model == str(runs[0])
    server.name = str(runs[1])
    monkeypatch.setattr(transport, "RECHECK_SECONDS", 0)
    assert type(answer(engine)) is LoadError


def test_a_reply_that_names_another_model_fails(runs, keep):
    server = keep(MockVLLM(runs[0], names=("first", "second")))
    engine = keep(load_engine("second", base_url=server.url))
    assert answer(engine).model == "second"
    server.routes["/v1/completions"] = lambda body: server.route_v1_completions(body) | {"model": "other"}
    assert type(error := answer(engine)) is LoadError and "answered as 'other'" in str(error)


def test_a_hosted_reply_is_reported_under_its_own_name(hosted, connect):
    def named(engine, name):
        hosted.routes[CHAT] = lambda _: whole("Hi") | {"model": name}
        return answer(engine)

    engine = connect()
    assert [named(engine, name).model for name in ("echo-2026-01-01", "echo-2026-02-02")][1] == "echo-2026-02-02"
    assert {chunk.model for chunk in engine.submit("Hi")} == {"echo-2026-02-02"}
    router = connect()
    assert [named(router, name).model for name in ("big", "small")] == ["big", "small"]
    engine = connect()
    assert named(engine, "echo").model == "echo" and type(named(engine, "other")) is LoadError


def test_vllm_tells_its_weights(runs, keep):
    server = keep(MockVLLM(runs[0]))
    engine, server.versions = keep(load_engine("served", base_url=server.url)), ["step-7"]
    assert answer(engine).weight_version == "step-7"
    server.versions = ["step-7", "step-8"]
    assert type(error := answer(engine)) is EngineError and "weights changed" in str(error)


@pytest.mark.parametrize("backend", MOCKS)
def test_a_revoked_key_is_an_access_error(runs, keep, backend):
    server = keep(MOCKS[backend](runs[0]))
    engine = keep(load_engine(runs[0], backend, base_url=server.url))
    server.answer = lambda _: Reply({"message": "Forbidden"}, 403)
    assert type(answer(engine)) is AccessError


def salted(salt):
    return InferRequest([{"role": "user", "content": "Hi"}], cache_salt=salt)


@pytest.mark.parametrize(("backend", "route"), [("vllm", "/v1/completions"), ("sglang", "/generate")])
def test_a_salt_reaches_the_server(runs, keep, backend, route):
    server = keep(MOCKS[backend](runs[0]))
    engine = keep(load_engine(runs[0], backend, base_url=server.url))
    assert [answer(engine, salted(salt)).inexact for salt in ("a@b/" * 200, "b", "b", None)] == [[]] * 4
    first, second, third, none = (body.get("cache_salt") for body in server.bodies(route))
    assert first != second == third and first and none is None


def test_a_salt_that_cannot_part_the_cache_is_flagged(hosted, connect):
    assert one(connect(server="openai"), salted("a" * 999)).inexact == ["cache_salt"]
    assert len(hosted.bodies(CHAT)[0]["prompt_cache_key"]) == 64
    assert one(connect(), salted("a")).inexact == ["cache_salt"]
    with pytest.raises(UnsupportedError, match="cache_salt"):
        connect(on_inexact="error").submit(salted("a"))
