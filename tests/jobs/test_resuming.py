import errno
import gc
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import public_data
import pytest
import tiny
from echo_engine import EchoEngine
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_openai import MockOpenAI
from mock_server import Reply
from toy import ToyEngine, with_logits

from framework import AccessError, Backend, EngineError, InferError, InvalidRequestError, load_engine, run_batch
from framework.apps.jobs.flight import Streaks
from framework.runtime import load

SEED = {"seed": 5}


def numbered(count):
    return [{"prompt": str(number), "note": "é"} for number in range(count)]


def failing(condition, error=EngineError):
    def before(text):
        if condition(int(text)):
            raise error("it broke")

    return EchoEngine(before=before)


@pytest.fixture
def unbroken(files):
    run_batch(EchoEngine(), *files.write(numbered(300)), SEED)
    whole = files.output.read_bytes()
    files.output.unlink()
    return whole


def test_five_kills_give_the_rows_of_one_unbroken_run(files, tmp_path):
    source = public_data.FOLDER / "gsm8k-200.jsonl"
    if not source.exists():
        source, _ = files.write([{"question": f"What is {number} + {number}?"} for number in range(200)])
    folder = tiny.save(tmp_path / "model", tiny.random_model(max_position_embeddings=1024))
    script, output = Path(__file__).with_name("kill_and_resume.py"), tmp_path / "out.parquet"
    files.output, files.record = tmp_path / "out.parquet.job.jsonl", tmp_path / "out.parquet.job.json"
    counts = json.loads(subprocess.check_output([sys.executable, script, folder, source, output]))
    assert len(counts) == 5 and 0 < counts[0] < counts[-1] < 200
    with load_engine(folder) as engine:
        seed = json.loads(files.record.read_text())["settings"]["seed"]
        run_batch(engine, source, tmp_path / "whole.parquet", {"max_tokens": 8, "seed": seed}, field="question")
    assert files.output.read_bytes() == (tmp_path / "whole.parquet.job.jsonl").read_bytes()
    assert output.read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    assert len(set(files.read("response"))) > 190


def test_a_file_cut_at_any_byte_resumes_to_the_same_rows(files):
    paths = files.write(numbered(3))
    with pytest.raises(EngineError):
        run_batch(failing(lambda number: number == 2, error=AccessError), *paths, SEED, max_in_flight=1)
    unfinished = b"".join(reversed(files.output.read_bytes().splitlines(keepends=True)))
    files.output.write_bytes(unfinished)
    run_batch(EchoEngine(), *paths, SEED)
    whole = files.output.read_bytes()
    for content in (unfinished, whole):
        for length in [*range(0, len(content), 23), len(content) - 1]:
            files.output.write_bytes(content[:length] + b"\0" * (length % 2) * (length % 5))
            run_batch(engine := EchoEngine(), *paths, SEED, use_tqdm=False)
            assert files.output.read_bytes() == whole
            assert len(engine.seen) <= 3 - content[:length].count(b"\n")


def test_rows_are_written_as_they_finish_and_end_in_order(files):
    sizes = {}

    def before(text):
        sizes[text] = files.output.stat().st_size
        return 0.2 if text == "0" else 0

    run_batch(EchoEngine(before=before), *files.write(numbered(6)), max_in_flight=2)
    assert 0 < sizes["2"] < sizes["5"]
    assert files.read("prompt") == list("012345") and files.read("_row") == [None] * 6


def test_ctrl_c_keeps_what_has_finished(files, unbroken):
    def before(text):
        if text == "50":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 60 if int(text) >= 50 else 0

    with pytest.raises(KeyboardInterrupt):
        run_batch(EchoEngine(before=before), files.source, files.output, SEED, max_in_flight=4)
    assert 46 <= run_batch(EchoEngine(), files.source, files.output).resumed <= 50
    assert files.output.read_bytes() == unbroken


@pytest.mark.parametrize("step", ["append", "sort"])
def test_a_full_disk_loses_nothing(files, unbroken, monkeypatch, tmp_path, step):
    write = os.pwrite

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def filling(descriptor, data, offset):
        return full() if offset >= 9000 else write(descriptor, data[: 9000 - offset], offset)

    with monkeypatch.context() as patch, pytest.raises(InferError, match=r"No space.*goes on"):
        patch.setattr(*((os, "pwrite", filling) if step == "append" else (shutil, "copymode", full)))
        run_batch(EchoEngine(), files.source, files.output, SEED)
    kept = files.output.read_bytes().count(b"\n")
    assert run_batch(EchoEngine(), files.source, files.output).resumed == kept > 30
    assert files.output.read_bytes() == unbroken and len(list(tmp_path.iterdir())) == 3


def test_a_limit_is_the_start_of_the_whole_job(files, unbroken):
    for limit, rows, new in [(5, 5, 5), (2, 5, 0), (None, 300, 295), (None, 300, 0)]:
        assert run_batch(engine := EchoEngine(), files.source, files.output, SEED, limit=limit).rows == rows
        assert len(engine.seen) == new
    assert files.output.read_bytes() == unbroken


def test_failed_rows_are_retried_only_when_asked(files, unbroken):
    paths = files.source, files.output
    assert run_batch(failing(lambda number: number % 2, error=KeyError), *paths, SEED).failed == 150
    assert files.read("error")[1] == {
        "line": 2,
        "type": "engine",
        "message": "the request failed: KeyError: 'it broke'",
    }
    assert run_batch(EchoEngine(), *paths).failed == 150
    assert run_batch(engine := EchoEngine(), *paths, retry_failed=True).failed == 0
    assert len(engine.seen) == 150 and files.output.read_bytes() == unbroken


def test_100_failures_in_a_row_stop_the_job_and_are_tried_again(files, unbroken):
    with pytest.raises(EngineError, match=r"100 failures in a row \(line 120: it broke"):
        run_batch(failing(lambda number: number >= 20), files.source, files.output, SEED, max_in_flight=1)
    assert len(files.read()) == 120
    run_batch(EchoEngine(), files.source, files.output)
    assert files.output.read_bytes() == unbroken


def test_rows_that_always_fail_do_not_hold_a_job_up_for_ever(files):
    engine, paths = failing(lambda number: number < 150), files.write(numbered(160))
    with pytest.raises(EngineError, match="100 failures"):
        run_batch(engine, *paths)
    assert run_batch(engine, *paths).failed == 150


def test_quick_failures_among_slow_answers_are_no_streak(files):
    rows = [{"prompt": "" if number % 50 else "a"} for number in range(300)]
    assert run_batch(EchoEngine(before=lambda _: 0.2), *files.write(rows)).failed == 294


@settings(max_examples=60)
@given(st.lists(st.booleans(), min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_the_longest_streak_does_not_depend_on_the_order_of_finishing(failed, random):
    streaks, pending, longest, left = Streaks(), [], 0, len(failed)
    while left or pending:
        if left and (not pending or random.random() < 0.6):
            pending, left = [*pending, streaks.start()], left - 1
        else:
            turn = pending.pop(random.randrange(len(pending)))
            longest = max(longest, streaks.finish(turn, failed=failed[turn]))
    assert longest == max(sum(run) for _, run in itertools.groupby(failed))


@pytest.mark.parametrize(
    "refusal",
    [
        Reply({"error": "no"}, 401),
        Reply({"error": "revoked"}, 403),
        Reply({"error": {"code": "insufficient_quota"}}, 429),
    ],
)
def test_a_refused_key_or_a_spent_quota_stops_the_job(files, refusal):
    class Metered(MockOpenAI):
        left = 3

        def route_v1_chat_completions(self, body):
            self.left -= 1
            return refusal if self.left < 0 else super().route_v1_chat_completions(body)

    paths = files.write(list("abcdef"))
    with Metered() as server:
        with load_engine("echo", base_url=server.url, api_key="sk-old") as engine:
            with pytest.raises(EngineError, match=r"stopped: .*4(01|03|29)"):
                run_batch(engine, *paths, max_in_flight=1)
            assert files.read("response") == list("abc")
        server.left = 3
        with load_engine("echo", base_url=server.url, api_key="sk-new", timeout=9, max_concurrency=2) as engine:
            run_batch(engine, *paths)
    assert files.read("response") == list("abcdef") and "sk-" not in files.record.read_text()


def test_a_dead_engine_stops_the_job_and_marks_no_row(files):
    with ToyEngine(with_logits(lambda *_: 1 / 0)) as engine, pytest.raises(EngineError, match=r"stopped.*ZeroDivision"):
        run_batch(engine, *files.write(numbered(5)))
    assert files.read() == []


@pytest.mark.parametrize(
    ("engine_options", "config", "options", "message"),
    [
        ({"dtype": "bfloat16"}, {}, {}, "dtype was 'float32' and is now 'bfloat16'"),
        ({"generation": {"top_k": 3}}, {}, {}, "top_k was unset and is now 3"),
        ({"chat_template": "{{ messages }}"}, {}, {}, "chat_template has changed"),
        ({}, {"temperature": 0}, {}, "temperature was unset and is now 0"),
        ({}, {"seed": 6}, {}, "seed was 5 and is now 6"),
        ({}, {"max_tokens": 3}, {}, "max_tokens was 2"),
        ({}, {}, {"field": "note"}, "field was unset"),
        ({}, {}, {"output_prefix": "x"}, "output_prefix"),
    ],
)
def test_resuming_with_other_settings_is_refused(files, engine_options, config, options, message):
    paths, usual = files.write(numbered(2)), {"max_tokens": 2, "seed": 5}
    with ToyEngine() as first, ToyEngine(**engine_options) as second:
        run_batch(first, *paths, usual, limit=1)
        before = files.output.read_bytes(), files.record.read_bytes()
        with pytest.raises(InvalidRequestError, match=message):
            run_batch(second, *paths, usual | config, **options)
        assert (files.output.read_bytes(), files.record.read_bytes()) == before
        assert run_batch(first, *paths, usual | {"temperature": 1}).resumed == 1  # the default, spelled out
        assert run_batch(second, *paths, usual | config, **options, overwrite=True).resumed == 0


def test_what_a_bare_engine_was_loaded_with_is_recorded(files, command, monkeypatch):
    monkeypatch.delattr(EchoEngine, "fingerprint")
    monkeypatch.setattr(load, "installed_backends", lambda: {"echo": Backend(name="echo", engine=EchoEngine)})

    def batch(*options):
        return command("batch", "--backend", "echo", *(part for each in options for part in ("-o", each)))

    files.write(["a"])
    assert batch("api_key=sk-1", "style=loud")[0] == 0
    assert batch("api_key=sk-2", "timeout=3", "style=loud")[0] == 0
    assert "option style has changed" in batch("style=soft")[2]
    assert "option strategy has changed" in batch("style=loud", "strategy=bold")[2]
    assert "model was unset and is now 'another'" in command("batch", "--backend", "echo", "--model", "another")[2]


def test_files_that_are_not_the_jobs_are_left_alone(files, tmp_path):
    def refused(message, output=files.output, **options):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(InvalidRequestError, match=message):
            run_batch(EchoEngine(), files.source, output, **options)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    files.write(numbered(3))
    (tmp_path / "link").symlink_to(files.source)
    refused("overwrite the input", tmp_path / "link", overwrite=True)
    refused("not a plain file", tmp_path)
    refused("No such file", tmp_path / "no" / "out.jsonl")
    refused("JSON Lines", tmp_path / "out.xlsx")
    files.output.write_text("my notes")
    refused("no job's output", overwrite=True)
    files.output.unlink()
    run_batch(EchoEngine(), files.source, files.output)
    lines, record = files.output.read_text().splitlines(keepends=True), files.record.read_text()
    for content in ["my notes", '{"a": 1}', lines[1], files.source.read_text(), "".join(lines * 2), "x\n" + lines[1]]:
        files.output.write_text(content)
        refused(r"did not write|was edited")
    files.write(numbered(4))
    refused("the input has changed")
    files.record.write_text(record.replace('"format_version": 2', '"format_version": 3'))
    refused("format version 3")
    files.record.write_text("mine")
    refused("not a job's record", overwrite=True)


def test_an_input_that_changes_under_the_job_stops_it(files):
    with pytest.raises(InferError, match="changed while the job ran"):
        run_batch(EchoEngine(before=lambda _: files.write(["c"]) and 0), *files.write(["a", "b"]), max_in_flight=1)


def test_memory_does_not_grow_with_the_rows(files):
    def peak(count):
        engine, paths = EchoEngine(), files.write([{"prompt": f"{number:0400}"} for number in range(count)])
        engine.before = lambda _: engine.seen.clear()
        gc.collect()
        tracemalloc.start()
        try:
            run_batch(engine, *paths, max_in_flight=8, overwrite=True, use_tqdm=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(200)
    assert any(peak(1200) < 1.2 * small for _ in range(3))  # a table of the interpreter's own may grow in any one run


def test_a_controller_and_its_arguments_decide_the_answers(files, command):
    files.write(["a", "b"])
    shared = ["batch", "--max-tokens", "3", "--seed", "1", "--controller"]
    assert command(*shared, "majority-vote:n=3", "--limit", "1")[0] == 0
    assert "n was 3 and is now 2" in command(*shared, "majority-vote:n=2")[2]
    assert "controller was 'majority-vote' and is now unset" in command(*shared[:-1])[2]
    assert command(*shared, "majority-vote: n=3")[0] == 0
    resumed = files.output.read_bytes()
    assert command(*shared, "majority-vote:n=3", "--overwrite")[0] == 0
    assert files.output.read_bytes() == resumed


def test_an_adapters_content_decides_the_answers(files, command, model, tmp_path):
    files.write([{"prompt": "good"}, {"prompt": "good", "adapter": "tuned"}, {"prompt": "good", "adapter": "absent"}])
    arguments = ["batch", "--max-tokens", "8", "--temperature", "0", "--adapter", f"tuned={tmp_path / 'lora'}"]
    tiny.random_adapter(tmp_path / "lora", model)
    assert "line 3: unknown adapter 'absent'" in command(*arguments)[2]
    assert len(set(files.read("response"))) == 3
    tiny.random_adapter(tmp_path / "lora", model, seed=1)
    assert "the adapter tuned has changed" in command(*arguments)[2]
