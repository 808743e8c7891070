"""The files in format1/ were written by release 0.1.0, each in one unbroken run. They are a promise."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from echo_engine import EchoEngine
from tokenizers import processors
from toy import SteeredEngine

from framework import InvalidRequestError, run_batch
from framework.apps.jobs.job import Job, JobOptions
from framework.apps.jobs.reading import FileSource
from framework.apps.jobs.score import ScoreTask

CONFIG = {"max_tokens": 4, "temperature": 0.5, "seed": 1}


@pytest.fixture(scope="module")
def engine():
    tokenizer, specials = tiny.byte_tokenizer(), [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    with SteeredEngine(tokenizer=tokenizer) as engine:
        yield engine


@pytest.fixture
def stopped(files, tmp_path):
    """Gives a stored job as it was after its first row, and returns the rows of the whole run."""

    def stop(name, output="out.jsonl"):
        stored = Path(__file__).with_name("format1") / name
        files.source, files.output = Path(shutil.copy(stored, tmp_path)), tmp_path / output
        files.record = Path(shutil.copy(stored.with_suffix(".out.jsonl.job.json"), tmp_path / f"{output}.job.json"))
        lines = stored.with_suffix(".out.jsonl").read_text().splitlines(keepends=True)
        files.output.write_text(lines[0])
        return list(map(json.loads, lines))

    return stop


def test_a_table_is_read_as_it_was_and_its_columns_beat_the_flags(files, stopped, engine):
    whole, record = stopped("table.tsv", "out.jsonl.gz"), files.record.read_bytes()
    assert run_batch(engine, files.source, files.output, CONFIG, field="question").resumed == 1
    assert files.read() == whole and files.record.read_bytes() == record


def test_prompts_are_tokenised_as_they_were(files, stopped, engine):
    whole = stopped("prompts.jsonl")
    with pytest.raises(InvalidRequestError, match="max_tokens was 4"):
        run_batch(engine, files.source, files.output, CONFIG | {"max_tokens": 5})
    assert run_batch(engine, files.source, files.output, CONFIG).resumed == 1
    assert files.read() == whole

    run_batch(engine, files.source, files.output, CONFIG, overwrite=True)
    assert json.loads(files.record.read_text())["format_version"] == 2
    assert files.read()[0] == whole[0] and files.read()[3] != whole[3]


def test_texts_and_pairs_are_scored_as_they_were(files, stopped, engine):
    whole = stopped("scores.jsonl")
    with Job(ScoreTask(source=FileSource(files.source), window=6, stride=3), files.output, JobOptions()) as job:
        assert job.run(engine, {}).resumed == 1
    assert files.read("logprob") == pytest.approx([row["logprob"] for row in whole], abs=1e-4)


def test_a_record_with_few_settings_resumes_on_those(files):
    paths = files.write('"a"\n"b"\n"c"\n')
    settings = {
        "command": "batch",
        "input": "sha256:b417f45aab5f1b5db4a2da55bd24a30bfabfe2734639c27bba854680d409f895",
        "seed": 5,
        "sampling": {"max_tokens": 2},
    }
    files.record.write_text(json.dumps({"format": "framework-infer job", "format_version": 1, "settings": settings}))
    files.output.write_text('{"text": "a", "response": "A"}\n{"_row": 3, "text": "c", "response": "C"}\n{"_row": 2, "t')
    run_batch(EchoEngine(), *paths, {"max_tokens": 2})
    assert files.read("response") == ["A", "b|123714067845148", "C"]


def test_overwrite_spares_a_file_that_took_the_outputs_place(files, stopped, engine):
    stopped("prompts.jsonl")
    files.output.write_text('{"response": "my own"}\n')
    with pytest.raises(InvalidRequestError, match="not as a job left it"):
        run_batch(engine, files.source, files.output, overwrite=True)
