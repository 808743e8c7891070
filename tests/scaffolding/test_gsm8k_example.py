import json
import runpy
from pathlib import Path

import pytest

from framework import load_engine
from framework_scaffolding import BestOfN, MajorityVote, ScaffoldingLlm

pytest.importorskip("matplotlib")
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/gsm8k_compute.py"))


def test_it_resumes_and_plots_what_the_controllers_would_answer(folder, tmp_path, capsys):
    problems, cache, plot = (tmp_path / name for name in ("test.jsonl", "cache.jsonl", "plot.svg"))
    problems.write_text(
        "".join(json.dumps({"question": f"{n} + 1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(3))
    )
    arguments = f"{problems} --model {folder} --samples 4 --max-tokens 20 --cache {cache} --plot {plot}".split()
    EXAMPLE["main"](arguments)
    table = capsys.readouterr().out
    assert "| vote | 4 |" in table and "Accuracy" in plot.read_text()

    cache.write_text(cache.read_text()[:-40])
    EXAMPLE["main"](arguments)
    assert capsys.readouterr().out == table
    assert cache.read_text().count('"prompt"') == 4  # only the row that was cut off is drawn again

    row = json.loads(cache.read_text().splitlines()[-1])
    samples = EXAMPLE["read_cache"](cache, row["settings"])[row["prompt"]]
    with load_engine(folder, "native", dtype="bfloat16") as engine:
        for kind in (MajorityVote, BestOfN):
            with ScaffoldingLlm(kind(n=4), engine) as llm:
                live = llm.generate(row["prompt"], {"seed": 0, "temperature": 0.7, "max_tokens": 20})
            assert EXAMPLE["choose"](kind, row["prompt"], samples[:4]) == (
                live.text,
                live.usage.completion_tokens,
            )


def test_accuracy_is_averaged_over_every_starting_sample():
    samples = {"q": [{"text": text, "logprobs": [-1.0] * 2} for text in "1123"]}
    right, tokens = EXAMPLE["measure"](MajorityVote, 3, {"q": "1"}, samples)
    assert (right.tolist(), tokens.tolist()) == ([3 / 4], [6])
