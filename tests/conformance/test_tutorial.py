"""The backend that docs/plugins.md builds, installed and checked as its reader would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PACKAGE = DOCS / "examples" / "framework-plain"
SOURCES = sorted(PACKAGE.glob("framework_plain/*.py"))


def test_the_page_shows_the_whole_package_and_it_is_under_60_lines():
    page = (DOCS / "plugins.md").read_text()
    assert [path.name for path in [PACKAGE / "pyproject.toml", *SOURCES] if path.read_text() not in page] == []
    assert 0 < sum(len(path.read_text().splitlines()) for path in SOURCES) < 60


def test_pip_installs_it_and_it_passes_the_kit(tmp_path, folder):
    source, site = shutil.copytree(PACKAGE, tmp_path / "source"), tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, source], check=True)
    shutil.rmtree(source)

    command = [sys.executable, "-m", "framework.apps.cli", "check", "--backend", "plain", "-m", folder, "--json"]
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}  # threads only slow a tiny model
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["engine"]["backend"] == "plain"
    others = {each["name"]: each["status"] for each in report["results"] if each["status"] != "passed"}
    refused = ("prompt_logprobs", "scoring", "json_schema", "regex", "choices", "grammar")
    skipped = ("prefix_cache", "pooling_batches", "pooling_limits", "embedding_options", "reranking")
    assert others == {**dict.fromkeys(skipped, "skipped"), **dict.fromkeys(refused, "refused")}
