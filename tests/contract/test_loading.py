"""Whatever stops a model from loading is said in one line."""

import errno
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from checks import one
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from framework import InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.pipeline.loading import machine


def assert_refused(error, message, *arguments, **options):
    with pytest.raises(error, match=message) as caught:
        load_engine(*arguments, **options)
    assert "\n" not in str(caught.value)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file(copy, backend, name):
    (copy / name).unlink()
    assert_refused(LoadError, name, copy, backend)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"])
def test_a_file_cut_short(copy, backend, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-40])
    assert_refused(LoadError, name.removesuffix(".json"), copy, backend)


def test_a_missing_shard(tmp_path, backend):
    shard = sorted(tiny.save(tmp_path, max_shard_size="50KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(LoadError, shard.name, tmp_path, backend)


def test_a_missing_tensor_is_not_made_up(copy, backend):
    tensors = load_file(copy / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if "1.mlp.up" not in name}, copy / "model.safetensors"
    )
    assert_refused(LoadError, "lack .*1.mlp.up_proj.weight", copy, backend)


@pytest.mark.parametrize("written", [{"eos_token_id": "1"}, {"top_p": 7}])
def test_a_bad_generation_config(tmp_path, backend, written):
    assert_refused(LoadError, next(iter(written)), tiny.save(tmp_path, generation=written), backend)


def test_too_little_memory(folder, backend, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    assert_refused(LoadError, "not enough memory for the weights", folder, backend)


def hub_error(status):
    cause = ConnectionError("no route")
    cause.response = status and SimpleNamespace(status_code=status)
    error = LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("config.json", hub_error(404), "no such model"),
        ("config.json", hub_error(None), "cannot be reached"),
        ("config.json", OSError(errno.ENOSPC, "full"), "the disk is full"),
        ("model.safetensors", RuntimeError("IO Error: No space left on device (os error 28)"), "the disk is full"),
        ("generation_config.json", hub_error(503), "generation_config.json"),
    ],
)
def test_a_failed_download(folder, backend, monkeypatch, name, error, message):
    def download(repo, filename, revision):
        if filename == name:
            raise error
        if not (folder / filename).exists():
            raise hub_error(404)
        return folder / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        "framework.pipeline.loading.checkpoint.Checkpoint.source", {"pretrained_model_name_or_path": str(folder)}
    )
    assert_refused(LoadError, message, "owner/model", backend)


def test_a_cached_sharded_model_needs_no_network(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--model", "a" * 40
    snapshot = tiny.save(repository / "snapshots" / commit, max_shard_size="50KB")
    (snapshot / "generation_config.json").unlink()
    (repository / ".no_exist" / commit).mkdir(parents=True)
    (repository / ".no_exist" / commit / "generation_config.json").touch()

    def download(repo, filename, revision):
        if not (snapshot / filename).exists():
            raise hub_error(None)
        return snapshot / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "framework.pipeline.loading.checkpoint.Checkpoint.source", {"pretrained_model_name_or_path": str(snapshot)}
    )
    with load_engine("owner/model", "native") as engine:
        assert engine.info.revision == commit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 9}, "unknown option 'max_model_length'; did you mean 'max_model_len'"),
        ({"dtype": "int3"}, "dtype"),
        ({"max_model_len": 513}, "context is 512"),
        ({"revision": "main"}, "is a folder"),
        ({"chat_template": "missing.jinja"}, "neither Jinja nor a readable file"),
        ({"self": 1}, "unknown option 'self'"),
    ],
)
def test_a_bad_option(folder, backend, options, message):
    assert_refused(InvalidRequestError, message, folder, backend, **options)


def test_auto_takes_native_where_it_can_and_says_when_it_cannot(folder, tmp_path, caplog):
    own = {"native": {"block_size": 8, "max_model_len": 64}, "absent": {"x": 1}, "natve": {}}
    with load_engine(folder, backend_options=own) as engine:
        assert (engine.info.backend, engine.info.max_model_len) == ("native", 64)
    other = tiny.save(tmp_path, tiny.random_model("starcoder2"))
    with load_engine(other, backend_options=own) as engine:
        assert (engine.info.backend, engine.info.max_model_len) == ("transformers", 512)
        assert one(engine, "Hi", max_tokens=2).choices[0].token_ids
    assert "using the transformers backend" in caplog.text and "starcoder2" in caplog.text
    assert "did you mean 'native'" in caplog.text and "absent" not in caplog.text
    assert_refused(UnsupportedError, "starcoder2", other, "native")
    assert_refused(InvalidRequestError, "block_size.*starcoder2", other, block_size=8)
