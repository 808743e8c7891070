"""The manual's shell examples. Commands run on tiny models, or are only parsed where they need more than that."""

import io
import re
import shlex
import sys
import tomllib

import pytest
import typer
from manual import ROOT, examples, pages_with

from framework.apps.cli import build_app, main

# They need a server, a cluster, a data set or a plugin, or take long. Each has tests of its own.
ONLY_PARSED = re.compile(
    r"^framework-infer (serve|check|bench|lm-eval)|base_url|backend[ =](anthropic|openai|ray|plain)"
)


def lines(page, start):
    script = "\n".join(examples(page, "sh")).replace("\\\n", " ")
    return [line.removeprefix("scripts/") for line in script.splitlines() if re.match(start, line)]


def words(line):
    """Up to any redirection."""
    return shlex.split(re.split(r" [<>|&](?: |$)", line)[0], comments=True)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_our_commands(page, readers_folder, monkeypatch, capsys):
    group = typer.main.get_group(build_app())
    for line in lines(page, "(scripts/)?framework-infer "):
        _, name, *arguments = words(line)
        if ONLY_PARSED.search(line):
            group.commands[name].make_context(name, arguments)
            continue
        monkeypatch.setattr(sys, "argv", words(line))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Once upon")))
        status, printed = main(), capsys.readouterr()
        is_verdict = name == "compare" and status == 1 and "error" not in printed.out + printed.err
        assert status == 0 or is_verdict, (line, printed)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_scripts_have_the_flags_that_it_gives_them(page):
    for line in lines(page, "python (-m benchmarks|docs/)"):
        _, *arguments = words(line)
        path = ROOT / (arguments[1].replace(".", "/") if arguments[0] == "-m" else arguments[0])
        source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        flags = [word[2:] for word in arguments if word.startswith("--")]
        declared = r'"(--)?{0}"|add_counts\(.*\b{0}='
        assert [flag for flag in flags if not re.search(declared.format(flag.replace("-", "[-_]")), source)] == []


def test_the_extras_that_it_installs_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert set(",".join(re.findall(r"'\.\[([\w,-]+)\]'", text)).split(",")) == set(extras)
