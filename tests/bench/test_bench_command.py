import json
import random
import sys

import pytest
from scripted import ScriptedEngine

import framework
from framework import InvalidRequestError
from framework.apps import cli
from framework.apps.bench.report import Latency
from framework.apps.bench.session import benchmark
from framework.apps.bench.texts import Texts
from framework.apps.bench.workloads import WORKLOADS, Run

TEXTS = Texts([f"q{n}" for n in range(80)], [(f"p{n}", f"a{n}") for n in range(69)])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["framework-infer", "bench", *map(str, arguments)])
        return cli.main(), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "run", "figures"),
    [
        ("decode", Run(2, [128]), {"output tokens/s": 64}),
        ("prefill", Run(0.5, [1]), {"prompt tokens/s": 1024}),
        ("batch", Run(4, [64] * 16), {"output tokens/s": 256}),
        ("long", Run(5, [64], 2), {"prompt tokens/s": 2048, "output tokens/s": 21}),
        ("long", Run(5, [64], 5), {"seconds": 5}),
        ("chat", Run(10, [100, 20] * 40), {"output tokens/s": 480}),
        ("eval", Run(7, [9] * 64), {"seconds": 7}),
    ],
)
def test_figures(name, run, figures):
    assert WORKLOADS[name].wrong_lengths(run.lengths) is None
    assert WORKLOADS[name].figures(run) == figures


def test_percentiles():
    assert Latency.of(range(200, 0, -1)) == Latency(median=100.5, p99=198, samples=200)
    assert Latency.of([3]).p99 == 3
    assert Latency.of([]) is None


def test_eval_shares_a_prefix_that_is_new_in_each_round():
    rng = random.Random(0)
    first, second = (TEXTS.conversations(WORKLOADS["eval"], rng) for _ in range(2))
    assert [messages[-1]["content"] for messages in first] == [f"p{n}" for n in range(5, 69)]
    assert all(messages[:10] == first[0][:10] for messages in first)
    assert [message["content"] for message in first[0][1:10:2]] == ["a0", "a1", "a2", "a3", "a4"]
    assert first[0][0] != second[0][0]


def test_data_is_read_from_lines_and_tables(tmp_path):
    chat = write_rows(tmp_path / "chat.jsonl", [{"turns": [f"q{n}", "second"]} for n in range(90)])
    problems = tmp_path / "eval.csv"
    problems.write_text("\ufeffQuestion;Answer\r\n" + "".join(f"p{n};a{n}\r\n" for n in range(70)), encoding="utf-8")
    assert Texts.read(chat, problems) == TEXTS


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"turns": ["a"]}] * 3, "has 3 rows, and the workload takes 80"),
        ([{"turns": ["a"]}, {"title": "a"}], "line 2: none of 'turns'"),
        ([{"turns": [{"a": 1}]}], "must hold text, not a dict"),
    ],
)
def test_bad_data(tmp_path, rows, message):
    with pytest.raises(InvalidRequestError, match=message):
        Texts.read(write_rows(tmp_path / "chat.jsonl", rows), None)


def test_the_engine_gets_the_workload_as_defined():
    engine = ScriptedEngine("abc")
    (result,) = benchmark(lambda: engine, [WORKLOADS["chat"]], TEXTS, rounds=2).workloads
    configs = [generation.request.config for generation in engine.generations[-160:]]
    assert {(c.temperature, c.top_p, c.max_tokens, c.ignore_eos) for c in configs} == {(0.8, 0.95, 128, False)}
    assert result.output_tokens == 80 * 4
    assert (result.time_to_first_token.samples, result.time_between_tokens.samples) == (160, 160 * 3)


def test_an_engine_that_stops_early_gets_no_figure():
    class Hasty(ScriptedEngine):
        def start(self, generations):
            for generation in generations:
                generation.emit(0, framework.backend.Token(65, -1.0))
                generation.finish(0, "stop")

    report = benchmark(Hasty, [WORKLOADS["decode"]], TEXTS, rounds=1)
    assert not report.workloads
    assert report.failed == {"decode": "expected 1 outputs of 16 tokens, got 1 of 1 to 1"}


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_json(bench, folder, backend):
    status, out, _ = bench("long", "batch", "-m", folder, "--backend", backend, "--shorten=32", "--rounds=2", "--json")
    report = json.loads(out)
    assert (status, report["format_version"], report["engine"]["backend"]) == (0, 1, backend)
    long, batch = report["workloads"]
    assert (long["prompt_tokens"], long["cached_tokens"], batch["output_tokens"]) == (128, 0, 32)
    assert len(batch["figures"]["output tokens/s"]["rounds"]) == 2
    assert batch["time_to_first_token"]["samples"] == batch["time_between_tokens"]["samples"] == 32
    assert batch["peak_memory_bytes"] > 50e6


def test_what_cannot_run_is_skipped_and_is_an_error_only_if_named(bench, folder):
    flags = ("-m", folder, "-o", "max_model_len=100", "--shorten=16", "--rounds=1")
    status, out, _ = bench(*flags)
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if "tokens/s" in line] == ["decode", "prefill", "batch"]
    assert "skipped long: it takes 260 tokens, and the context holds 100" in out
    assert "skipped chat: it needs --chat-data" in out
    assert bench("decode", "long", *flags)[0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["decod"], "decode"), (["eval"], "needs --eval-data"), (["--chat-data", "absent.jsonl"], "cannot read absent")],
)
def test_mistakes_are_found_before_loading(bench, arguments, message):
    status, out, err = bench(*arguments, "-m", "/no/such/model")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
