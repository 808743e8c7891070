"""Several ranks on gloo: the same bits as one, and no hang or stray process however they end."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from checks import assert_greedy_like, bits, ids, one, wait_until
from hypothesis import assume, given
from hypothesis import strategies as st
from ranks import rank_processes
from runners import assert_like, eventful_life

from framework import EngineError, InvalidRequestError, LoadError, load_engine
from framework_native.models.shard import Shard

REQUESTS = [ids(tiny.random_ids(length)) for length in (1, 40, 70)]
CONFIG = {"seed": 1, "n": 2, "max_tokens": 8, "top_logprobs": 3, "repetition_penalty": 1.2, "ignore_eos": True}


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 12), st.integers(12, 2000))
def test_shards_cover_everything_once_and_keep_queries_with_their_keys(kv_heads, group, ranks, width):
    assume(ranks <= kv_heads * group)
    model, shards = SimpleNamespace(kv_heads=kv_heads, query_heads=kv_heads * group), Shard(0, ranks).everyone()
    assert [column for shard in shards for column in shard.part(width)] == list(range(width))
    assert [head for shard in shards for head in shard.query_heads(model)] == list(range(kv_heads * group))
    for shard in shards:
        assert shard.part(width)
        assert {head // group for head in shard.query_heads(model)} == set(shard.kv_heads(model))
        assert len(shard.query_heads(model)) % len(shard.kv_heads(model)) == 0


@pytest.mark.parametrize(
    ("family", "settings", "dtype"),
    [("gpt2", {}, "float32"), ("lfm2", tiny.DISTINCTIVE["lfm2"] | {"hidden_size": 64}, "bfloat16")],
    ids=["uneven heads and learned positions", "more ranks than KV heads, and uneven states"],
)
def test_three_ranks_give_the_bits_of_one(tmp_path, family, settings, dtype):
    folder = tiny.save(tmp_path, tiny.random_model(family, **settings))
    results = []
    for ranks in (1, 3):
        with load_engine(
            folder, "native", dtype=dtype, tensor_parallel_size=ranks, max_num_batched_tokens=50
        ) as engine:
            assert len(rank_processes()) == (ranks if ranks > 1 else 0)
            results.append(list(map(bits, engine.infer(REQUESTS, CONFIG))))
            steering = {"vector": [1.0] * engine.info.hidden_size, "layers": 0, "mode": "project_out"}
            hooked = one(engine, REQUESTS[2], **CONFIG, steering=steering, activations={"layers": -1})
            results[-1].append(hooked.activations[-1].tobytes())
    assert results[0] == results[1]
    assert not rank_processes() and not torch.distributed.is_initialized()


def test_ranks_keep_the_bits_through_new_weights_an_adapter_and_sleep_with_experts(tmp_path):
    model, targets = tiny.distinctive_model("qwen3_moe"), ["k_proj", "o_proj"]
    alone, _ = eventful_life(tmp_path, model, targets)
    shared, oracles = eventful_life(tmp_path, model, targets, tensor_parallel_size=2)
    assert shared == alone
    for tokens, (oracle, text) in zip(shared, oracles, strict=True):
        assert_like(oracle, tokens, text)


def test_ranks_on_the_reference_kernels_and_one_that_dies_while_idle(folder, model):
    with load_engine(folder, "native", kernels="reference", tensor_parallel_size=2) as engine:
        assert_greedy_like(model, one(engine, REQUESTS[1], temperature=0, max_tokens=4, logprobs=True))
        rank_processes()[0].terminate()
        wait_until(lambda: not rank_processes())
        with pytest.raises(EngineError, match=r"rank 0 died \(signal 15"):
            engine.submit("Hi").result(30)


def test_close_ends_a_rank_that_is_stuck(folder):
    engine = load_engine(folder, "native", tensor_parallel_size=2)
    rank_processes()[1].suspend()
    handle = engine.submit("Hi")
    wait_until(lambda: engine.stats().running)
    engine.close()
    assert not rank_processes()
    with pytest.raises(EngineError, match="closed"):
        handle.result(30)


def test_a_load_that_fails_in_the_ranks_names_its_cause(tmp_path):
    tiny.edit_config(tiny.save(tmp_path), intermediate_size=80)
    with pytest.raises(LoadError, match=r"gate_proj.weight is \(72, 48\)"):
        load_engine(tmp_path, "native", tensor_parallel_size=2)
    assert not rank_processes()
    with pytest.raises(InvalidRequestError, match="tensor_parallel_size is 5, but the model has 4 attention heads"):
        load_engine(tmp_path, "native", tensor_parallel_size=5)


SCRIPT = """
import sys, time
from framework import load_engine

engine = load_engine(sys.argv[1], "native", tensor_parallel_size=2)
try:
    print("loaded", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    print(engine.infer(["Hi"], {"max_tokens": 3, "ignore_eos": True})[0].usage.completion_tokens, flush=True)
    time.sleep(60)
"""


def test_a_plain_scripts_ranks_outlive_ctrl_c_and_not_the_script(folder, tmp_path):
    (path := tmp_path / "script.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    with subprocess.Popen([sys.executable, path, folder], stdout=subprocess.PIPE, start_new_session=True) as script:
        try:
            assert script.stdout.readline() == b"loaded\n"
            ranks = psutil.Process(script.pid).children()
            meeting_place = ranks[0].cmdline()[-3]
            assert Path(meeting_place).is_dir()
            os.killpg(script.pid, signal.SIGINT)
            assert script.stdout.readline() == b"3\n"
        finally:
            script.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(ranks) == 2
    wait_until(lambda: all(map(has_ended, ranks)))
    assert not Path(meeting_place).exists()
