import io
import json
import logging
import sys
from pathlib import Path

import pytest
from checks import one
from scripted import ScriptedEngine
from seeing import drawn, save_seeing_model

from framework import InferError, InferRequest, RequestConfig, load_engine
from framework.apps.cli import answer, flags, main

GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def native(folder):
    with load_engine(folder) as engine:
        yield engine


@pytest.fixture
def cli(folder, monkeypatch, capsys):
    def call(command, *arguments, stdin=b""):
        shared = ["--model", str(folder), "--temperature", "0", "--max-tokens", "8"]
        monkeypatch.setattr(sys, "argv", ["framework-infer", command, *shared, *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main(), *capsys.readouterr()

    return call


def test_every_config_field_has_a_flag():
    assert set(flags.SAMPLING_FLAGS) == set(RequestConfig.model_fields) - {
        "stream",
        "return_details",
        "logits_processors",
        "activations",
        "steering",
        "structured_outputs_regex",
    }


def test_run_prints_the_answer_and_nothing_else(cli, native):
    assert cli("run", "Name a river.") == (0, one(native, "Name a river.", **GREEDY).text + "\n", "")
    assert cli("run", "Once", "--raw")[1] == one(native, InferRequest(prompt="Once"), **GREEDY).text + "\n"


def test_json_is_valid_where_stdout_is_ascii(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    assert cli("run", "Hi", "--json", "--stop", "é😀")[0] == 0
    sys.stdout.flush()
    assert json.loads(written.getvalue())["config"]["stop"] == ["é😀"]


def test_json_holds_the_response_and_the_flags_reach_it(cli, native):
    flags = "--json -n 2 --seed 3 --top-logprobs 2 --stop a --stop b --logit-bias 9=-1.5 --no-skip-special-tokens"
    response = json.loads(cli("run", "Hi", "--system", "Be brief.", "-o", "max_model_len=99", *flags.split())[1])
    expected = {"n": 2, "seed": 3, "stop": ["a", "b"], "logit_bias": {"9": -1.5}, "skip_special_tokens": False}
    assert expected.items() <= response["config"].items()
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert response["prompt_token_ids"] == native.tokenize(chat)
    assert len(response["choices"][1]["logprobs"]["content"][0]["top_logprobs"]) == 2


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_stdin_gives_one_prompt_however_it_was_saved(cli, native, encoding, newline):
    output = cli("run", "--json", stdin=f"café{newline}au lait{newline}".encode(encoding))[1]
    assert json.loads(output)["prompt_token_ids"] == native.tokenize([{"role": "user", "content": "café\nau lait"}])


def test_a_constraint_from_a_file_and_a_note_when_it_is_cut(cli, tmp_path):
    (schema := tmp_path / "a:{.json").write_text('{"const": "a long text"}', "utf-16")
    assert cli("run", "Hi", "--json-schema", str(schema)) == (
        0,
        '"a long \n',
        "[cut off, so it may not fit its constraint]\n",
    )
    schema.write_text("null")
    assert "not a JSON object" in cli("run", "Hi", "--json-schema", str(schema))[2]


def test_thinking_goes_to_stderr(cli, monkeypatch):
    monkeypatch.setattr(flags.Setup, "load", lambda _: ScriptedEngine("<think>hm</think>7"))
    assert cli("run", "Hi", "--max-tokens", "30") == (0, "7\n", "hm\n\n")
    status, output, error = cli("run", "Hi", "-n", "2")
    assert (status, output, error.count("cut off while thinking")) == (0, "[0] \n[1] \n", 2)


def test_an_image_goes_with_the_first_message(cli, tmp_path):
    save_seeing_model(tmp_path, "llava")
    drawn("red").save(image := tmp_path / "red.png")
    with load_engine(tmp_path) as engine:
        first = one(engine, InferRequest([hi := {"role": "user", "content": "<image>Hi"}], images=[image]), **GREEDY)
        history = [hi, first.choices[0].message, {"role": "user", "content": "More"}]
        second = one(engine, InferRequest(history, images=[image]), **GREEDY)
    shared = ["-m", str(tmp_path), "--image", str(image)]
    assert cli("run", "Hi", *shared)[1] == first.text + "\n"
    assert cli("chat", *shared, stdin=b"Hi\nMore\n")[1] == f"{first.text}\n{second.text}\n"


def test_chat_keeps_the_history_until_reset(cli, native):
    first = one(native, "Hi", **GREEDY)
    history = [{"role": "user", "content": "Hi"}, first.choices[0].message, {"role": "user", "content": "More"}]
    answers = [first.text, one(native, history, **GREEDY).text, one(native, "More", **GREEDY).text]
    assert cli("chat", stdin=b"Hi\nMore\n\n/reset\nMore\n/exit\nunread\n")[:2] == (0, "\n".join(answers) + "\n")


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["run", "Hi", "--temprature", "1"], b"", "--temperature"),
        (["run", "Hi", "--top-p", "2"], b"", "top_p"),
        (["run", "Hi", "--top-k", "many"], b"", "--top-k"),
        (["run", "Hi", "-o", "blok_size=8"], b"", "did you mean 'block_size'"),
        (["run", "Hi", "-o", "threads"], b"", "NAME=VALUE"),
        (["run", "Hi", "-o", "model=x"], b"", "--model"),
        (["run", "Hi", "--logprobs"], b"", "--json"),
        (["run", "Hi", "--model", "/no/such/folder"], b"", "neither a folder nor a hub id"),
        (["run", "x" * 600], b"", "512"),
        (["run"], b"\n", "empty"),
        (["run"], b"caf\xe9", "not UTF-8"),
        (["run", "Hi", "--json-schema", "{oops"], b"", "is not JSON"),
        (["run", "Hi", "--grammar", "missing.lark"], b"", "cannot read 'missing.lark'"),
        (["chat", "--image", "missing.png"], b"", "cannot read the image"),
        (["chat", "-n", "2"], b"", "one answer"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(cli, arguments, stdin, message):
    status, output, error = cli(*arguments, stdin=stdin)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_stdout_gets_one_line(cli, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert cli("run", "Hi", "--json") == (1, "", "error: cannot write: the disk is full\n")


def test_a_model_cannot_send_commands_to_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    answer.show("a\x1b[2J\n")
    assert capsys.readouterr().out == "a\\x1b[2J\n"


ESCAPES = "\x1b]0;MARK\x07\x9b2J\u202e"


def has_escapes(text):
    return any(character in text for character in "\x1b\x07\x9b\u202e")


def test_no_error_log_or_json_holds_control_characters(cli, monkeypatch, tmp_path, caplog):
    (source := tmp_path / "p.jsonl").write_text(json.dumps({"messages": [{"role": ESCAPES}]}))
    for arguments in (["compare", "--input", str(source), "-b", "top_k=1"], ["run", "Hi", "--" + ESCAPES]):
        status, _, error = cli(*arguments)
        assert status == 2 and "MARK" in error and not has_escapes(error)

    def load(_):
        logging.getLogger("another.library").warning("its config says %s", ESCAPES)
        return ScriptedEngine(ESCAPES)

    monkeypatch.setattr(flags.Setup, "load", load)
    printed = cli("run", "Hi", "--json", "--max-tokens", "32")[1]
    assert json.loads(printed)["choices"][0]["message"]["content"] == ESCAPES and not has_escapes(printed)
    assert "MARK" in caplog.records[-1].getMessage() and not has_escapes(caplog.records[-1].getMessage())
    assert not has_escapes(str(InferError(ESCAPES)))
