"""The names that mean a GGUF file, and the files that are refused."""

import random
import shutil
from types import SimpleNamespace

import converted
import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from converted import LOGPROBS, extract, quantising, rewrite
from huggingface_hub.errors import RemoteEntryNotFoundError

from framework import InferError, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.backend import Checkpoint, LocalOptions, ModelOrigin, open_checkpoint

COMMIT = "a" * 40


@pytest.fixture
def file(tmp_path):
    return extract("llama", tmp_path)


def opened(name, **options):
    return open_checkpoint(name, LocalOptions(**options))


def files_of(name):
    return sorted({tensor.path.name for tensor in opened(name).gguf.tensors.values()})


def assert_refused(model, message, kind=LoadError):
    with pytest.raises(kind, match=message):
        load_engine(model)


def split(file, target):
    rewrite(file, target, split_max_tensors=15, small_first_shard=True)
    return sorted(target.parent.glob(f"{target.stem}-0*"))


def test_a_folder_means_its_only_model_or_the_one_with_a_tag(tmp_path):
    for name in ("Tiny-Q4_K_M.gguf", "mmproj-F16.gguf"):
        extract("llama", tmp_path, name)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert files_of(tmp_path) == ["Tiny-Q4_K_M.gguf"]

    for name in ("Tiny-Q4_K.gguf", "Tiny.BF16.gguf", "F16/Tiny.F16.gguf"):
        extract("llama", tmp_path, name)
    assert_refused(tmp_path, "several GGUF files.*Tiny-Q4_K_M.gguf")
    assert_refused(f"{tmp_path}:Q8_0", "no GGUF file for Q8_0.*Tiny-Q4_K_M.gguf")
    for tag, name in (("q4_k_m", "Tiny-Q4_K_M.gguf"), ("Q4_K", "Tiny-Q4_K.gguf"), ("F16", "Tiny.F16.gguf")):
        assert files_of(f"{tmp_path}:{tag}") == [name]


def test_a_folder_with_transformers_files_too_means_those(folder, tmp_path):
    both = shutil.copytree(folder, tmp_path / "both")
    file = extract("llama", both)
    assert opened(both).gguf is None
    assert opened(file).raw_config["hidden_size"] == 32
    assert opened(file).find("config.json") is None


def test_a_file_needs_no_suffix_and_has_no_revision(file):
    blob = file.rename(file.with_name("sha256-0123"))
    assert files_of(blob) == ["sha256-0123"]
    with pytest.raises(InvalidRequestError, match="revision"):
        opened(blob, revision="main")


@pytest.mark.parametrize("name", ["absent.gguf", "models/absent.gguf", "here/sub/absent.gguf", "/no/such/absent.gguf"])
def test_a_missing_file_is_not_sought_on_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    (tmp_path / "here" / "sub").mkdir(parents=True)
    assert_refused(name, "no such file")


def test_splits_are_one_model(file, tmp_path, backend):
    parts = split(file, tmp_path / "split.gguf")
    assert len(parts) > 2
    with load_engine(parts[1], backend) as engine:
        torch.testing.assert_close(converted.logprobs(engine), LOGPROBS["llama"], atol=1e-3, rtol=0)


def test_every_split_is_needed_and_is_in_the_fingerprint(file, tmp_path):
    parts = split(file, tmp_path / "split.gguf")
    before = ModelOrigin(parts[0]).weights()
    assert ModelOrigin(f"{tmp_path}:split").weights() == before
    parts[-1].write_bytes(parts[-1].read_bytes()[:-40] + bytes(range(40)))
    assert ModelOrigin(parts[0]).weights() != before

    assert_refused(shutil.copy(parts[0], tmp_path / "renamed.gguf"), f"is split 1 of {len(parts)}")
    shutil.copy(parts[1], parts[2])
    assert_refused(parts[0], f"{parts[2].name} is split 2")
    parts[2].unlink()
    assert_refused(parts[0], f"{parts[2].name} is missing")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every repository has the files in `snapshot`, and is in the cache."""
    repository = tmp_path / "cache" / "models--owner--tiny"
    hub = SimpleNamespace(snapshot=repository / "snapshots" / COMMIT, downloaded=set())
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)

    def download(repo, filename, revision):
        if not (hub.snapshot / filename).exists():
            raise RemoteEntryNotFoundError(
                "absent", response=SimpleNamespace(status_code=404, headers={}, request=None)
            )
        hub.downloaded.add(filename)
        return hub.snapshot / filename

    def files(repo, revision):
        return [each.relative_to(hub.snapshot).as_posix() for each in hub.snapshot.rglob("*.*")]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    return hub


def test_only_the_chosen_file_is_downloaded(hub, file):
    extract("llama", hub.snapshot, "tiny-Q8_0.gguf")
    assert files_of("owner/tiny") == files_of("owner/tiny-GGUF") == ["tiny-Q8_0.gguf"]
    extract("llama", hub.snapshot, "tiny-Q4_0.gguf")
    (hub.snapshot / "F16").mkdir()
    parts = split(file, hub.snapshot / "F16" / "tiny-F16.gguf")

    assert_refused("owner/tiny", "several GGUF files; choose as in owner/tiny/F16/tiny-F16-00001")
    assert_refused("owner/tiny/other.gguf", "other.gguf is missing")
    assert files_of("owner/tiny:q8_0") == files_of("owner/tiny/tiny-Q8_0.gguf") == ["tiny-Q8_0.gguf"]
    assert hub.downloaded == {"tiny-Q8_0.gguf"}
    assert files_of("owner/tiny:F16") == [each.name for each in parts[1:]]
    assert opened("owner/tiny:F16").revision == COMMIT


def test_a_tag_is_found_in_the_cache_when_the_hub_is_not(hub, monkeypatch):
    def unreachable(repo, revision):
        raise ConnectionError("no route")

    extract("llama", hub.snapshot, "Q8_0/tiny-Q8_0.gguf")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    assert files_of("owner/tiny:Q8_0") == ["tiny-Q8_0.gguf"]
    assert_refused("owner/other:Q8_0", "cannot be reached")


def test_a_backend_that_reads_the_files_itself_is_told(file):
    with pytest.raises(LoadError, match="not a GGUF file"):
        Checkpoint(file, LocalOptions())
    for name in (file, "owner/tiny-GGUF:Q4_K_M"):
        with pytest.raises(UnsupportedError, match="does not load GGUF"):
            load_engine(name, "vllm")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<html>Not found</html>", "is not a GGUF file"),
        (lambda data: b"tjgg" + data[4:], "before GGUF"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
        (lambda data: data[:4] + data[4:8][::-1] + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "damaged"),
        (lambda data: data[:10], "cut short"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:-64], "cut short"),
    ],
)
def test_a_damaged_file_is_refused_by_name(file, content, message):
    file.write_bytes(content(file.read_bytes()))
    assert_refused(file, f"model.gguf .*{message}")


def test_damage_anywhere_in_a_header_is_never_a_crash(file):
    data, end, generator, refused = file.read_bytes(), int(gguf.GGUFReader(file).data_offset), random.Random(0), 0
    for _ in range(150):
        at = generator.randrange(end)
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :])
        try:
            opened(file)
        except InferError:
            refused += 1
    assert refused > 75


@pytest.mark.parametrize(
    ("metadata", "kind", "message"),
    [
        ({"general.type": "adapter"}, LoadError, "LoRA adapter"),
        ({"general.architecture": "clip"}, LoadError, "mmproj"),
        ({"general.architecture": "falcon"}, UnsupportedError, "architecture is 'falcon'"),
        ({"llama.pooling_type": 3}, UnsupportedError, "embeds or ranks"),
        ({"llama.attention.causal": False}, UnsupportedError, "llama.attention.causal=False"),
        ({"llama.attention.clamp_kqv": 8.0}, UnsupportedError, "llama.attention.clamp_kqv=8.0"),
        ({"llama.rope.dimension_count": 8}, UnsupportedError, "rope.dimension_count=8"),
        ({"llama.block_count": 2**31}, LoadError, "its tensors are of 2"),
        ({"llama.attention.head_count": 8}, LoadError, "8 heads"),
        ({"llama.attention.head_count_kv": 4}, LoadError, "attn_k.* has 32 rows"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, LoadError, "lacks llama.attention.layer_norm_rms"),
        ({"tokenizer.ggml.pre": "newer"}, UnsupportedError, "pre-tokenizer 'newer'.*tokenizer="),
        ({"tokenizer.ggml.pre": None}, UnsupportedError, "pre-tokenizer 'default'"),
    ],
)
def test_what_would_run_wrongly_is_refused(file, tmp_path, metadata, kind, message):
    assert_refused(rewrite(file, tmp_path / "changed.gguf", metadata), message, kind)


def test_a_missing_tensor_is_refused(file, tmp_path, backend):
    def change(name, data):
        return None if name == "blk.1.ffn_up.weight" else (data, None)

    with pytest.raises(LoadError, match=r"lack .*layers\.1\.mlp\.up_proj"):
        load_engine(rewrite(file, tmp_path / "changed.gguf", change=change), backend)


def test_a_rare_type_is_widened_with_a_warning(file, tmp_path, caplog):
    def wider(name, data):
        repeats = {"ffn_down": (1, 8), "ffn_up": (8, 1), "ffn_gate": (8, 1)}.get(name.split(".")[-2], (1, 1))
        return np.tile(data, repeats[: data.ndim]), None

    wide = rewrite(file, tmp_path / "wide.gguf", change=wider)
    with load_engine(rewrite(wide, tmp_path / "a.gguf", change=quantising("TQ2_0", widened=True))) as engine:
        expected = converted.logprobs(engine)
    assert "widened" not in caplog.text
    with load_engine(rewrite(wide, tmp_path / "b.gguf", change=quantising("TQ2_0"))) as engine:
        assert torch.equal(converted.logprobs(engine), expected)
    assert "TQ2_0 tensors" in caplog.text
