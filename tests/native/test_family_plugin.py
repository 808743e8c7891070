"""The plugins in docs/models.md, laid out as pip would leave them."""

import re
import sys
from pathlib import Path

import pytest
import tiny
from checks import assert_greedy_like, one

from framework import UnsupportedError, load_engine
from framework.plugins.discovery import installed_plugins

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(model_type):
        site = tmp_path / "site"
        files = {path: code for code, path in re.findall(r"```py\n(# (\S+\.py).*?)```", PAGE.read_text(), re.DOTALL)}
        files["framework_gemma-1.dist-info/METADATA"] = "Name: framework-gemma\nVersion: 1\n"
        files["framework_gemma-1.dist-info/entry_points.txt"] = "[framework_infer]\ngemma = framework_gemma\n"
        files["framework_exaone-1.dist-info/METADATA"] = "Name: framework-exaone\nVersion: 1\n"
        files["framework_exaone-1.dist-info/entry_points.txt"] = "[framework_infer]\nexaone = framework_exaone\n"
        for path, text in files.items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text.replace('"gemma"', f'"{model_type}"'))
        monkeypatch.syspath_prepend(site)
        installed_plugins.cache_clear()
        return files

    yield install
    installed_plugins.cache_clear()
    for module in ("framework_gemma", "framework_gemma.description", "framework_exaone"):
        sys.modules.pop(module, None)


def assert_runs(folder, model, **options):
    with load_engine(folder, "native", **options) as engine:
        assert_greedy_like(model, one(engine, "good night", temperature=0, max_tokens=8, logprobs=True))


def test_an_outside_plugin_adds_a_family(install, tmp_path):
    model = tiny.random_model("gemma", head_dim=16)
    folder = tiny.save(tmp_path / "model", model)
    with pytest.raises(UnsupportedError, match="this model's type is 'gemma'"):
        load_engine(folder, "native")
    install("gemma")
    assert_runs(folder, model)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_family_made_of_existing_blocks_takes_few_lines(install, tmp_path, kernels):
    windowed = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    model = tiny.random_model("exaone4", **windowed)
    assert len(install("gemma")["framework_exaone.py"].splitlines()) <= 40
    assert_runs(tiny.save(tmp_path / "model", model), model, kernels=kernels)


def test_a_plugin_cannot_take_a_bundled_familys_place(install, folder, model, caplog):
    install("llama")
    assert_runs(folder, model)
    assert "several plugins describe the family llama" in caplog.text
    assert "framework_gemma.description" not in sys.modules
