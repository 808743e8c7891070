"""The GPU benchmark's own workings, on the CPU: nothing else would notice if it broke before a GPU came."""

import sys
from pathlib import Path


def test_the_engines_run_a_random_checkpoint_and_a_stopped_or_failed_one_is_marked(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from benchmarks.gpu import contest, report, shapes, workloads

    monkeypatch.setattr(contest, "WARM_UPS", ())
    monkeypatch.setitem(workloads.WORKLOADS, "decode", workloads.Workload(1, (3, 3), (4, 4)))
    monkeypatch.setitem(workloads.WORKLOADS, "batch", workloads.Workload(3, (5, 20), (5, 20)))
    token_bytes = shapes.write_checkpoint(shapes.SHAPES["tiny"], tmp_path)
    assert token_bytes == 2 * (128 * (512 + 128 + 64 + 64 + 128 + 3 * 128) + 3 * 128)

    pythons = dict.fromkeys([contest.NATIVE, *contest.TRANSFORMERS], Path(sys.executable))
    results = contest.Contest(tmp_path, 512, "cpu", pythons | {contest.VLLM: Path("false")}, patience=1e-9).run(1)
    assert [result.error is None for result in results.values()] == [True, True, True, False], results
    stopped = [[rates.stopped for rates in results[engine].rates.values()] for engine in pythons]
    assert stopped == [[False, False], [False, True], [False, True]]

    results[contest.NATIVE].rates["decode"].values = [1e9 / token_bytes]
    text = report.as_markdown("tiny", results, token_bytes, bandwidth=4e9)
    assert (text.count("| < "), text.count("| > "), text.count("failed")) == (2, 2, 2)
    assert "1.0 GB/s, 25% of" in text
