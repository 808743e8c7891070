"""The programs of scripts/gpu-check, on the CPU: nothing else would notice if they broke before a GPU came."""

import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from framework.apps.bench.workloads import OUTPUT_RATE

sys.path.insert(0, str(Path(__file__).parents[2]))  # the benchmarks are not installed
from benchmarks import runner
from benchmarks.gpu import first_look, shapes
from benchmarks.gpu.lineup import Lineup
from benchmarks.gpu.rows import ROWS
from benchmarks.report import as_markdown
from benchmarks.results import Results


@pytest.fixture
def cuda():
    """No simulated GPU here."""


@pytest.mark.skipif(not hasattr(transformers.ContinuousBatchingConfig, "page_size"), reason="older than the peer's pin")
def test_the_engines_take_turns_on_a_mixture_and_a_stopped_or_failed_one_is_marked(tmp_path, monkeypatch):
    loaded, most_loaded = set(), []

    class InProcess:
        """Saves starting torch for each engine."""

        def __init__(self, python, module, **settings):
            self.module, self.settings, self.worker = module, settings, None

        def call_and_pause(self, method, **arguments):
            if self.module == "vllm_worker":
                raise runner.BenchmarkError("it broke")
            if self.worker is None:
                name = self.module.title().replace("_", "")
                self.worker = getattr(importlib.import_module(f"benchmarks.workers.{self.module}"), name)(
                    **self.settings
                )
                loaded.add(self)
                most_loaded.append(len(loaded))
            return json.loads(json.dumps(getattr(self.worker, method)(**json.loads(json.dumps(arguments)))))

        def close(self):
            if hasattr(self.worker, "_engine"):
                self.worker._engine.close()
            self.worker = None
            loaded.discard(self)

    monkeypatch.setattr(runner, "WorkerProcess", InProcess)
    monkeypatch.setattr("torch.set_num_threads", lambda threads: None)
    for name, row in ROWS.items():
        small = replace(row.workload, requests=min(2, row.workload.requests), prompt_tokens=20, output_tokens=6)
        monkeypatch.setitem(ROWS, name, replace(row, workload=small))
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    token_bytes = shapes.write_checkpoint(shapes.SHAPES["tiny"] | experts, tmp_path)
    assert token_bytes == 2 * (128 * (512 + 128 + 64 + 64 + 128 + 4 + 2 * 3 * 32) + 3 * 128 + 2 * 64)

    for patience in (0, 1e-9):
        results = Results(model="tiny", cpu="none", threads=1, command="", trials_model="tiny")
        Lineup(tmp_path, "cpu", results, 1, patience, lambda: None).run(4e9, token_bytes, Path("vllm"))
        rows, text = {row.name: row for row in results.rows}, as_markdown(results)
        assert {entry.engine for row in rows.values() for entry in row.entries if not entry.rounds} == {"vllm"}, text
        assert (text.count("< "), text.count("| > ")) == ((4, 2) if patience else (0, 0))
    assert set(most_loaded) == {1} and not loaded
    assert rows["samples"].entries[0].rounds[0]["output tokens"] == 2 * 16 * 6
    native = rows["decode"].entries[0].median(OUTPUT_RATE)
    assert rows["decode"].ratio("limit", OUTPUT_RATE) == pytest.approx(native * token_bytes / 4e9)
    assert (
        rows["batch-invariant long"].ratio("native, default", OUTPUT_RATE) and "batch: vllm  failed: it broke" in text
    )


def test_the_first_look_passes_a_sound_engine_and_notices_one_bit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(first_look, "PROMPT_LENGTHS", (20, 1))
    monkeypatch.setattr(first_look, "TIMED_TOKENS", 9)
    look, generate = first_look.FirstLook(tmp_path, "tiny", "cpu"), first_look.FirstLook._generate
    assert look.run() and capsys.readouterr().out.count(": yes") == 4

    def batch_dependent(self, engine, prompts):
        return [
            [(token, logprob + 1e-9 * len(prompts)) for token, logprob in each]
            for each in generate(self, engine, prompts)
        ]

    monkeypatch.setattr(first_look.FirstLook, "_generate", batch_dependent)
    assert not look.run() and capsys.readouterr().out.count(": NO") == 2
