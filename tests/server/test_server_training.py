"""The training routes, driven by the remote backend and by bare requests."""

import contextlib
import json
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from checks import wait_until
from safetensors.torch import save

from framework import InferError, InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework_server import create_app

KEY = "sesame"
RAW = {"content-type": "application/octet-stream"}
PROMPT = tiny.random_ids(20)
CONFIG = {"max_tokens": 5, "seed": 1, "logprobs": True, "ignore_eos": True}
POSTS = ("pause", "resume", "sleep", "wake_up", "update_weights", "v1/load_lora_adapter", "v1/unload_lora_adapter")


def bits(engine, adapter=None, **config):
    (response,) = engine.infer([InferRequest(prompt_token_ids=PROMPT, adapter=adapter)], CONFIG | config)
    return [(token.token_id, token.logprob) for token in response.choices[0].logprobs.content]


def native_on(model):
    return load_engine(model, "native", tokenizer=tiny.byte_tokenizer(), threads=1, dtype="float32")


@pytest.fixture(scope="module")
def newer(model):
    return tiny.nudged(model)


@pytest.fixture(scope="module")
def new_bits(newer):
    with native_on(newer) as engine:
        return bits(engine)


@pytest.fixture(scope="module")
def shared(folder, server_class, tmp_path_factory):
    options = {"api_key": KEY, "enable_training_routes": True, "weights_dirs": [tmp_path_factory.mktemp("weights")]}
    with (
        native_on(folder) as engine,
        contextlib.closing(server_class(engine, stall_timeout=0.05, **options)) as served,
        load_engine(folder, base_url=served.url, api_key=KEY, max_retries=0) as remote,
    ):
        served.http.headers["authorization"] = f"Bearer {KEY}"
        served.remote, served.folder = remote, options["weights_dirs"][0]
        yield served


@pytest.fixture
def trainable(shared, model):
    yield shared
    shared.engine.resume()
    shared.engine.update_weights(model)
    shared.engine.wake()


def test_the_routes_need_the_flag_and_the_key(served, trainable, native, folder, model):
    for path in POSTS:
        assert served.http.post(f"/{path}", json={}).status_code == 404
        assert trainable.http.post(f"/{path}", json={}, headers={"authorization": ""}).status_code == 401
    with pytest.raises(InvalidRequestError, match="need an API key"):
        create_app(native, enable_training_routes=True, no_api_key=True)
    with load_engine(folder, base_url=served.url) as remote:
        assert not (remote.is_paused or remote.is_sleeping)
        for call in (remote.pause, remote.sleep, lambda: remote.update_weights(model)):
            with pytest.raises(UnsupportedError, match="--enable-training-routes"):
                call()


def test_uploaded_and_named_weights_give_a_fresh_engines_bits(trainable, model, newer, new_bits):
    remote, old_bits, version = trainable.remote, bits(trainable.remote), trainable.engine.weight_version
    assert remote.update_weights(newer) == version + 1 == remote.infer(["Hi"], CONFIG)[0].weight_version
    assert bits(remote) == new_bits != old_bits
    tiny.save(trainable.folder / "old", model, max_shard_size="40KB")
    remote.update_weights("old")
    assert bits(remote) == old_bits
    remote.update_weights(tiny.save(trainable.folder / "new", newer) / "model.safetensors")
    assert bits(remote) == new_bits

    mixed = {name: each.bfloat16() if "norm" in name else each for name, each in model.state_dict().items()}
    remote.update_weights(iter(mixed.items()))
    uploaded = bits(remote)
    trainable.engine.update_weights(mixed)
    assert bits(remote) == uploaded != new_bits


def test_refused_weights_change_nothing(trainable, newer, tmp_path):
    before, whole = (bits(trainable.remote), trainable.engine.weight_version), save(newer.state_dict())
    torch.save(newer.state_dict(), trainable.folder / "pickled.bin")
    for body in (whole[:-1], whole[:100], b"", (trainable.folder / "pickled.bin").read_bytes()):
        reply = trainable.http.post("/update_weights", content=body, headers=RAW)
        assert reply.status_code == 400 and "not a whole safetensors file" in reply.text
    with pytest.raises(InvalidRequestError, match="lm_head"):
        trainable.remote.update_weights(newer.state_dict() | {"lm_head.weight": torch.zeros(2, 2)})

    outside = tiny.save(tmp_path / "outside", newer)
    (trainable.folder / "link").symlink_to(outside)
    (indexed := trainable.folder / "indexed").mkdir()
    index = {"weight_map": {"lm_head.weight": str(outside / "model.safetensors")}}
    (indexed / "model.safetensors.index.json").write_text(json.dumps(index))

    def refusal(body):
        reply = trainable.http.post("/update_weights", json=body)
        assert reply.status_code == 400
        return reply.text

    for path in (str(outside), f"../{tmp_path.name}/outside", "link", "indexed", "missing", "nul\0"):
        assert "within the server's --weights-dir" in refusal({"path": path})
        assert "--weights-dir" in trainable.refusal("/v1/load_lora_adapter", lora_name="a", lora_path=path)
    assert "safetensors" in refusal({"path": "pickled.bin"})
    assert "NCCL" in trainable.refusal("/update_weights", update_info={})
    assert trainable.http.post("/update_weights?runing=keep", content=whole, headers=RAW).status_code == 400
    assert (bits(trainable.remote), trainable.engine.weight_version) == before


def test_a_cut_upload_changes_nothing(trainable, newer, new_bits, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(staging := tmp_path / "staging"))
    staging.mkdir()
    before, whole = (bits(trainable.remote), trainable.engine.weight_version), save(newer.state_dict())
    head = f"POST /update_weights HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Content-Type: application/octet-stream\r\nContent-Length: {len(whole)}\r\n\r\n"
    with socket.create_connection(trainable.address) as connection:
        connection.sendall(head.encode() + whole[:-4])
        wait_until(lambda: any(staging.iterdir()))
        assert (bits(trainable.remote), trainable.engine.weight_version) == before
    wait_until(lambda: not any(staging.iterdir()))
    assert (bits(trainable.remote), trainable.engine.weight_version) == before
    trainable.remote.update_weights(newer)
    assert bits(trainable.remote) == new_bits


def test_adapters_from_memory_and_from_a_folder(trainable, model):
    remote, adapted = trainable.remote, tiny.random_adapter(trainable.folder / "lora", model)
    trainable.engine.load_adapter("local", trainable.folder / "lora")
    expected = bits(trainable.engine, "local")
    for source in (adapted, "lora"):
        remote.load_adapter("mine", source)
        assert bits(remote, "mine") == expected != bits(remote)
    remote.unload_adapter("mine")
    assert set(trainable.engine.adapters) == {"local"}
    with pytest.raises(LoadError, match="--weights-dir"):
        remote.load_adapter("mine", "missing")

    def listed():
        return [card["id"] for card in trainable.http.get("/v1/models").json()["data"]][1:]

    body = {"lora_name": "sql", "lora_path": "lora"}
    assert trainable.http.post("/v1/load_lora_adapter", json=body).status_code == 200
    assert listed() == ["sql"] and bits(remote, "sql") == expected
    assert "load_inplace" in trainable.refusal("/v1/load_lora_adapter", **body)
    assert trainable.http.post("/v1/unload_lora_adapter", json={"lora_name": "sql"}).status_code == 200
    assert listed() == [] and "sql" in trainable.refusal("/v1/unload_lora_adapter", 404, lora_name="sql")
    (trainable.folder / "lora" / "adapter_model.bin").touch()
    assert "no pickles" in trainable.refusal("/v1/load_lora_adapter", **body)
    (trainable.folder / "lora" / "adapter_model.bin").unlink()


def test_a_paused_server_is_healthy_and_holds_requests_for_the_new_weights(trainable, newer, new_bits):
    remote = trainable.remote
    remote.pause()
    assert remote.is_paused and trainable.http.get("/is_paused").json() == {"is_paused": True}
    handle = remote.submit(InferRequest(prompt_token_ids=PROMPT), CONFIG)
    wait_until(lambda: trainable.engine.stats().waiting)
    with pytest.raises(TimeoutError):
        handle.result(0.15)
    assert trainable.http.get("/health").status_code == 200
    remote.update_weights(newer)
    remote.resume()
    assert [(each.token_id, each.logprob) for each in handle.result().choices[0].logprobs.content] == new_bits


@pytest.mark.parametrize("stream", [False, True])
def test_each_token_keeps_its_version_through_an_update_in_flight(trainable, folder, newer, stream, monkeypatch):
    engine, old = trainable.engine, trainable.engine.weight_version
    calls, is_paused, start = [], threading.Event(), engine.infer_async

    def dawdle(output_ids, logits):
        calls.append(None)
        is_paused.wait(0.1 if len(calls) > 3 else 0)
        return logits

    async def start_slowly(request, config):
        return await start(request, config.model_copy(update={"logits_processors": [dawdle]}))

    monkeypatch.setattr(engine, "infer_async", start_slowly)
    request, config = InferRequest(prompt_token_ids=PROMPT), CONFIG | {"max_tokens": 200, "n": 1 if stream else 2}
    # One at a time, so the second choice begins under the new weights.
    with (
        load_engine(folder, base_url=trainable.url, api_key=KEY, max_concurrency=1) as remote,
        ThreadPoolExecutor() as pool,
    ):
        answer = pool.submit(
            lambda: remote.submit(request, config).result() if stream else remote.infer([request], config)[0]
        )
        wait_until(lambda: len(calls) > 3)
        remote.pause()
        is_paused.set()
        try:
            remote.update_weights(newer, running="recompute")
        finally:
            remote.resume()
        response = answer.result()
    first, *others = response.choices
    kept = first.weight_versions.count(old)
    assert response.weight_version == old and 3 <= kept < 200
    assert first.weight_versions == [old] * kept + [old + 1] * (200 - kept)
    assert all(each.weight_versions == [old + 1] * 200 for each in others)
    (score,) = engine.score([(PROMPT + first.token_ids[:kept], first.token_ids[kept:])])
    assert [token.logprob for token in score.tokens] == [token.logprob for token in first.logprobs.content[kept:]]


def test_a_sleeping_server_is_healthy_and_wakes_as_vllms_does(trainable, newer, new_bits):
    remote = trainable.remote
    remote.sleep(2)
    with pytest.raises(InferError, match="asleep"):
        bits(remote)
    assert remote.is_sleeping and trainable.http.get("/health").status_code == 200
    assert trainable.http.post("/wake_up?tags=weights").status_code == 200 and remote.is_sleeping
    remote.update_weights(newer)
    remote.wake()
    assert bits(remote) == new_bits and not remote.is_sleeping


def test_the_servers_logprobs_mode_is_only_a_default(serve, native, folder):
    served = serve(native, logprobs_mode="processed_logprobs")
    body = {"prompt": PROMPT, "max_tokens": 1, "top_k": 1, "logprobs": 0}

    def logprob(**more):
        return served.post("/v1/completions", **body, **more)["choices"][0]["logprobs"]["token_logprobs"][0]

    assert logprob() == 0 > logprob(logprobs_mode="raw")
    config = {"max_tokens": 1, "temperature": 0.01, "logprobs": True, "seed": 0}
    expected = native.infer(["Hi"], config)[0].choices[0].logprobs.content[0].logprob
    for options in ({}, {"tokenizer": False}, {"api": "responses"}):
        with load_engine(folder, base_url=served.url, **options) as remote:
            assert remote.infer(["Hi"], config)[0].choices[0].logprobs.content[0].logprob == expected


@pytest.mark.parametrize("stream", [False, True])
def test_sampling_masks_cross_the_wire(trainable, stream):
    request, config = InferRequest(prompt_token_ids=PROMPT), CONFIG | {"top_k": 4, "return_sampling_mask": True}
    got = trainable.remote.submit(request, config).result() if stream else trainable.remote.infer([request], config)[0]
    expected = trainable.engine.infer([request], config)[0].choices[0].sampling_mask
    assert got.choices[0].sampling_mask == expected and len(expected) == 5


def test_sampling_masks_count_towards_a_replys_size(serve, native):
    served, body = (
        serve(native, max_reply_bytes=5000),
        {"prompt": PROMPT, "max_tokens": 5, "return_sampling_mask": True},
    )
    assert "top_k" in served.refusal("/v1/completions", top_p=0.5, **body)
    assert served.post("/v1/completions", top_k=3, **body)["choices"][0]["sampling_mask"]


def test_settings_in_a_body_are_refused_and_not_passed_over(trainable):
    assert "in the query" in trainable.refusal("/pause", mode="keep")
    assert "in the query" in trainable.refusal("/sleep", level=2)
    assert not trainable.engine.is_paused and not trainable.engine.is_sleeping


def test_an_index_that_cannot_be_read_is_the_clients_fault(trainable):
    (trainable.folder / "hollow/model.safetensors.index.json").mkdir(parents=True)
    (trainable.folder / "nested").mkdir()
    (trainable.folder / "nested/model.safetensors.index.json").write_text("[" * 100_000)
    for path in ("hollow", "nested"):
        reply = trainable.http.post("/update_weights", json={"path": path})
        assert reply.status_code == 400 and "damaged" in reply.text
