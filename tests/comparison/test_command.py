import json
import sys

import pytest
from tiny import TEMPLATE

from framework.apps.cli import flags, main

SECOND = ["-b", "block_size=8"]


@pytest.fixture
def cli(folder, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        shared = ["--model", str(folder), "--max-tokens", "8"]
        monkeypatch.setattr(sys, "argv", ["framework-infer", "compare", *shared, *arguments])
        return main(), *capsys.readouterr()

    return call


def test_the_table_the_page_and_the_exit_status(cli, tmp_path):
    status, output, _ = cli("Hi", "Name a river.", *SECOND, "--html", "page.html")
    assert (status, output.splitlines()[-1]) == (0, "OK: 2 identical (tolerance 0.01)")
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]
    assert "Name a river." in (tmp_path / "page.html").read_text()

    rude = ["-b", "chat_template=" + TEMPLATE.replace("kind", "rude")]
    status, output, _ = cli("Hi", *rude)
    assert (status, "1: The rendered prompts differ at character 4" in output) == (1, True)
    assert cli("Hi", *rude, "--accept", "template, rounding")[0] == 0


def test_each_side_gets_the_shared_flags_and_then_its_own(cli):
    sides = ["-a", "stop=7", "-b", "backend=transformers", "-b", "max-tokens=3", "-b", 'logit_bias={"9": 1}']
    result = json.loads(cli("Hi", "--raw", "--json", "--top-k", "4", *sides)[1])
    first, second = (result["prompts"][0][side] for side in "ab")
    assert (result["format_version"], result["a"]["backend"], result["b"]["backend"]) == (1, "native", "transformers")
    assert {"top_k": 4, "max_tokens": 8, "stop": ["7"], "temperature": 0}.items() <= first["config"].items()
    assert {"top_k": 4, "max_tokens": 3, "stop": [], "logit_bias": {"9": 1}}.items() <= second["config"].items()
    assert len(first["prompt_token_ids"]) == 2


def test_two_sets_of_options_load_one_engine(cli, monkeypatch):
    loads, load = [], flags.Setup.load
    monkeypatch.setattr(flags.Setup, "load", lambda setup: loads.append(setup) or load(setup))
    assert (cli("-b", "top_k=3")[0], len(loads)) == (0, 1)


@pytest.mark.parametrize(
    ("name", "content", "more"),
    [
        ("p.txt", "café\r\n\r\n{x}\u2028y\r\n".encode("utf-16"), []),
        ("p.jsonl", '\ufeff"café"\n\n{"prompt": "{x}\u2028y", "id": 4}'.encode(), []),
        ("p.json", '[\n"café",\n"{x}\u2028y"]'.encode(), []),
        ("p.data", '{"q": "café", "a": 1}\n{"q": "{x}\u2028y"}\n'.encode(), ["--field", "q"]),
        ("p.csv", "A;Q\n1;café\n2;{x}\u2028y\n3;z\n".encode(), ["--field", "q", "--limit", "2"]),
    ],
)
def test_a_file_gives_the_same_prompts_however_it_was_saved(cli, tmp_path, name, content, more):
    (tmp_path / name).write_bytes(content)
    output = cli("--input", name, "--json", *SECOND, *more)[1]
    assert output.isascii()
    result = json.loads(output)
    assert [each["prompt"] for each in result["prompts"]] == ["café", "{x}\u2028y"]


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ([], None, "say what differs"),
        (["-b", "api_key:sk-secret"], None, "NAME=VALUE"),
        (["-b", "top_p=2"], None, "top_p"),
        (["-b", "base_url=http://127.0.0.1:1", "-o", "api_key=sk-secret"], None, "give it with -a or -b"),
        (["-b", "base_url=http://127.0.0.1:1", "-o", "api_key_env=KEY"], None, "give it with -a or -b"),
        ([*SECOND, "--controller", "majority-vote"], None, "--controller"),
        ([*SECOND, "--max-tokens", "0"], None, "cannot be 0"),
        ([*SECOND, "-n", "2"], None, "n cannot be set"),
        ([*SECOND, "--accept", "all"], None, "unknown verdict"),
        ([*SECOND, "--tolerance", "-1"], None, "tolerance"),
        ([*SECOND, "--html", "no/page.html"], None, "folder is missing"),
        ([*SECOND, "--html", "."], None, "not a plain file"),
        ([*SECOND, "--html", "x" * 300], None, "too long"),
        ([*SECOND, "--field", "q"], None, "only with --input"),
        ([*SECOND, ""], None, "empty"),
        ([*SECOND, "--input", "absent.txt"], None, "cannot read"),
        (["Hi"], b'"Hi"', "not both"),
        (["--html", "./p.jsonl"], b'"Hi"', "overwrite the input"),
        ([], b"\n", "no prompts"),
        ([], b'"Hi"\n\n{"prompt": ', "line 3"),
        ([], b'"Hi"\n5', "line 2"),
        ([], b'{"question": "Hi"}', "--field"),
        (["--field", "q"], b'{"q": "Hi"}\n{"a": "Hi"}', "line 2: there is no column 'q'"),
        ([], b"[" * 100_000, "too deep"),
        ([], b'"caf\xc3\xa9"\n"caf\xe9"', "UTF-8"),
        ([], b'"Hi"\n' * 1001, "more than 1000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_gets_one_line_before_any_model_loads(cli, tmp_path, monkeypatch, arguments, content, message):
    monkeypatch.delattr(flags.Setup, "load")
    if content is not None:
        (tmp_path / "p.jsonl").write_bytes(content)
        arguments = [*arguments, *SECOND, "--input", "p.jsonl"]
    status, output, error = cli(*arguments)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error and "sk-secret" not in error
