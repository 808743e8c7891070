import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from framework.apps.bench.workloads import OUTPUT_RATE, PROMPT_RATE, SECONDS, WORKLOADS

sys.path.insert(0, str(Path(__file__).parents[2]))  # the benchmarks are not installed
from benchmarks.chart import as_svg
from benchmarks.errors import BenchmarkError
from benchmarks.limits import Shape
from benchmarks.race import Heat, Lane, Race, Rules
from benchmarks.report import as_markdown
from benchmarks.results import Entry, Results, RowResult, save
from benchmarks.rows import BEST_PEER, ROWS
from benchmarks.runner import Task
from benchmarks.trials import Trials


class Steady:
    def __init__(self, figures, error=None, after=0):
        self.figures, self.error, self.after, self.calls, self.is_open = figures, error, after, 0, False

    def version(self):
        return "1"

    def measure(self, task):
        self.calls, self.is_open = self.calls + 1, True
        if self.error and self.calls > self.after:
            raise self.error
        return self.figures

    def close(self):
        self.is_open = False


def rate(value, **settings):
    return Steady({OUTPUT_RATE: value}, **settings)


def race(folder, name, runners, skip_below=0):
    row = ROWS[name]
    lanes = []
    for label, runner in runners.items():
        engine, _, variant = label.partition(" ")
        lanes.append(Lane(Entry(engine=engine, variant=variant, is_peer=engine in row.peers), runner))
    result = RowResult(name=name, units=row.units, targets=row.targets, entries=[lane.entry for lane in lanes])
    results = Results(model="a<b", cpu="cpu", threads=2, command="", trials_model="a<b", rows=[result])
    Race(
        Rules(rounds=3, slow_rounds=2, skip_below=skip_below, drop_below=0.6),
        Trials(folder / "trials.json", "cpu", 2, "model"),
        lambda workload: Task(workload, [], []),
        lambda: save(folder / "results.json", results),
    ).run([Heat(row, result, lanes)])
    assert not any(runner.is_open for runner in runners.values())
    return results


def rounds(results):
    return [len(entry.rounds) for entry in results.rows[0].entries]


def test_best_variants_race_and_trials_are_not_repeated(tmp_path):
    rates = {"native": 150, "llama.cpp a": 90, "llama.cpp b": 100, "vllm a": 70, "transformers a": 20}
    for calls_of_the_loser in (2, 0):
        runners = {label: rate(value) for label, value in rates.items()}
        results = race(tmp_path, "decode", runners, skip_below=0.5)
        assert rounds(results) == [3, 0, 3, 3, 1]
        assert runners["llama.cpp a"].calls == calls_of_the_loser
        assert results.rows[0].ratio(BEST_PEER, OUTPUT_RATE) == 1.5


def test_each_of_longs_rates_has_its_own_best_variant(tmp_path):
    rates = {"native": (12, 12), "openvino a": (10, 2), "openvino b": (3, 6), "openvino c": (9, 5)}
    results = race(tmp_path, "long", {k: Steady({PROMPT_RATE: p, OUTPUT_RATE: o}) for k, (p, o) in rates.items()})
    assert rounds(results) == [2, 2, 2, 0]
    assert [results.rows[0].ratio(BEST_PEER, unit) for unit in (PROMPT_RATE, OUTPUT_RATE)] == [1.2, 2]


def test_fewer_seconds_win_and_a_skipped_peer_is_still_reported(tmp_path):
    times = {"native": 5, "vllm a": 10, "transformers a": 50}
    results = race(tmp_path, "eval", {label: Steady({SECONDS: value}) for label, value in times.items()}, 0.5)
    assert rounds(results) == [2, 2, 0]
    assert "trial only: 0.20x the best peer" in as_markdown(results)
    texts = [element.text for element in ElementTree.fromstring(as_svg([results]))]
    assert {"2.00x vllm", "a<b"} <= set(texts)


@pytest.mark.parametrize(
    ("native", "limit", "verdict"),
    [(131, 200, "met"), (115, 120, "met at the limit"), (105, 120, "missed"), (125, 135, "missed")],
)
def test_the_limit_excuses_only_a_target_beyond_it(tmp_path, native, limit, verdict):
    results = race(tmp_path, "decode", {"native": rate(native), "limit": rate(limit), "vllm a": rate(100)})
    assert results.rows[0].verdict(BEST_PEER, OUTPUT_RATE) == verdict


def test_a_failed_peer_is_reported_and_an_interrupted_race_keeps_its_rounds(tmp_path):
    runners = {"native": rate(9, error=KeyboardInterrupt(), after=3), "vllm a": rate(5, error=BenchmarkError("broke"))}
    with pytest.raises(KeyboardInterrupt):
        race(tmp_path, "batch", runners)
    results = Results.read(tmp_path / "results.json")
    assert rounds(results) == [2, 0]
    assert "batch: vllm a failed: broke" in as_markdown(results)
    assert not runners["native"].is_open


def test_limits_of_smollm2_135m(tmp_path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    (tmp_path / "config.json").write_text(json.dumps({**sizes, "num_attention_heads": 9, "num_key_value_heads": 3}))
    shape = Shape.read(tmp_path)
    assert shape.weight_bytes == 2 * (134_515_008 - 61 * 576)  # all its parameters but the norms'
    assert shape.fastest_run(WORKLOADS["decode"], shape.weight_bytes, 1e30).seconds == pytest.approx(129, abs=0.1)
    assert shape.fastest_run(WORKLOADS["prefill"], 1e30, 1e9).seconds == pytest.approx(108.7 + 0.06 + 9.08, abs=0.1)
