"""The kit on engines that offer little, die or hang, and from the command line and pytest."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from tiny import byte_tokenizer, random_model
from toy import HostedEngine, ToyEngine, ToyModel, with_logits, with_rules

from framework import Capabilities, InvalidRequestError, load_engine
from framework.apps.cli import flags, main
from framework.testing import check_engine, list_checks

ROOT = Path(__file__).parents[2]
PLUGINS_SUITE = """
import pytest
from toy import ToyEngine, with_rules
from framework import Capabilities
from framework.testing import ConformanceSuite, list_checks

class TestMine(ConformanceSuite):
    skip = tuple(set(list_checks()) - {"answer", "top_k", "min_p"})

    @pytest.fixture(scope="class")
    def engine(self):
        capabilities = Capabilities(exact=frozenset({"temperature", "top_k"}))
        with ToyEngine(with_rules(lambda rules: {"top_k": 0}), capabilities) as engine:
            yield engine
"""


@pytest.mark.parametrize(
    ("build", "passed", "refused"),
    [
        (lambda: HostedEngine(ToyEngine()), {"raw_logprobs", "sampling_order", "frequency_penalty"}, set()),
        (lambda: HostedEngine(ToyEngine(), ids_in_logprobs=True), {"logit_bias", "top_k"}, set()),
        (lambda: HostedEngine(ToyEngine(), ("logprobs",)), {"top_p", "logit_bias", "stream_joins"}, {"logprobs"}),
        (lambda: ToyEngine(capabilities=Capabilities()), {"answer", "text_matches_ids"}, {"top_k", "seed_repeats"}),
    ],
    ids=["no ids", "ids only in logprobs", "text alone", "no options"],
)
def test_an_engine_that_refuses_things_still_conforms(build, passed, refused):
    with build() as engine:
        report = check_engine(engine)
    assert report.ok, str(report)
    assert passed <= set(report.named("passed")) and refused <= set(report.named("refused"))


def test_a_correct_sampler_passes_on_a_flat_distribution_over_many_tokens():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(12_000)])
    model = random_model(vocab_size=len(tokenizer), num_hidden_layers=1)
    model.lm_head.weight.data /= 100
    names = ["temperature", "top_k", "top_p", "min_p", "sampling_order"]
    with load_engine(model, "native", tokenizer=tokenizer, threads=1) as engine:
        report = check_engine(engine, only=names)
    assert report.named("passed") == names, str(report)


def test_the_tolerance_widens_for_coarse_logits_unless_it_is_given():
    with ToyEngine(with_logits(lambda logits, _: (logits - 100).bfloat16().float()), dtype="bfloat16") as engine:
        reports = [check_engine(engine, only=["raw_logprobs"], tolerance=given) for given in (None, 0.2)]
    assert [(report.ok, report.tolerance) for report in reports] == [(True, 1), (True, 0.2)]


def test_a_report_in_which_nothing_passed_is_not_ok():
    with ToyEngine(capabilities=Capabilities()) as engine:
        report = check_engine(engine, only="top_k")
    assert (report.named("refused"), report.ok) == (["top_k"], False)


def test_one_inexact_case_does_not_excuse_a_silent_one():
    capabilities = Capabilities.everything().inexact_when("logprobs", lambda c: c.temperature == 0.25, "tempered")
    with ToyEngine(with_rules(lambda rules: {"logprobs_mode": "tempered"}), capabilities) as engine:
        (result,) = check_engine(engine, only=["raw_logprobs"]).results
    assert (result.status, "'temperature': 2.0" in result.detail) == ("failed", True)


def test_an_engine_that_dies_is_blamed_once():
    class Dies(ToyModel):
        def choose(self, rules, choice, tokens):
            if rules.min_p:
                raise MemoryError("\x1b[2J")
            return super().choose(rules, choice, tokens)

    with ToyEngine(Dies()) as engine:
        report = check_engine(engine, only=["answer", "min_p", "stop"])
    assert [result.status for result in report.results] == ["passed", "failed", "skipped"]
    assert "MemoryError: \\x1b[2J" in str(report)


def test_an_engine_that_hangs_fails_by_name():
    release = threading.Event()

    class Hangs(ToyModel):
        def run(self, rows):
            release.wait()
            return super().run(rows)

    with ToyEngine(Hangs()) as engine:
        report = check_engine(engine, timeout=0.05)
        release.set()
    assert (report.named("failed"), len(report.named("skipped"))) == (["answer"], len(list_checks()) - 1)


def test_it_runs_inside_an_event_loop():
    async def notebook_cell():
        return check_engine(ToyEngine(), only=["async_calls"])

    assert asyncio.run(notebook_cell()).ok


def test_a_backends_name_is_not_an_engine():
    with pytest.raises(InvalidRequestError, match="load_engine"):
        check_engine("native")


def test_a_plugins_suite_has_a_test_for_each_check(tmp_path):
    (tmp_path / "test_mine.py").write_text(PLUGINS_SUITE)
    command = [sys.executable, "-m", "pytest", "-v", "-o", f"pythonpath={ROOT / 'tests/support'}", "test_mine.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    outcomes = dict(re.findall(r"test_conformance\[(\w+)\] ([A-Z]+)", output))
    assert outcomes == {"answer": "PASSED", "top_k": "FAILED", "min_p": "SKIPPED"}, output


def test_the_docs_name_every_check():
    assert [name for name in list_checks() if f"`{name}`" not in (ROOT / "docs/plugins.md").read_text()] == []


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["framework-infer", "check", *arguments])
        return main(), *capsys.readouterr()

    return call


def test_the_command_exits_with_1_on_a_failure(cli, monkeypatch):
    monkeypatch.setattr(flags.Setup, "load", lambda setup: ToyEngine(with_rules(lambda rules: {"bias": ()})))
    status, output, _ = cli("--only", "answer", "--only", "logit_bias")
    assert (status, [line.split()[:2] for line in output.splitlines()[:2]]) == (
        1,
        [["passed", "answer"], ["FAILED", "logit_bias"]],
    )
    status, output, _ = cli("--only", "answer", "--only", "logit_bias", "--skip", "logit_bias", "--json")
    assert status == 0
    assert {"format_version": 1, "ok": True, "tolerance": 0.01}.items() <= json.loads(output).items()


def test_the_command_ends_even_if_the_engine_never_closes(cli, monkeypatch):
    release, statuses = threading.Event(), []

    class NeverCloses(HostedEngine):
        def close(self):
            release.wait()

    monkeypatch.setattr(flags.Setup, "load", lambda setup: NeverCloses(ToyEngine()))
    monkeypatch.setattr(os, "_exit", lambda status: (statuses.append(status), release.set()))
    assert "did not close" in cli("--only", "answer", "--timeout", "0.05")[2]
    assert statuses == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "topk"], "did you mean 'top_k'"),
        (["--only", "stop", "--skip", "stop"], "every check is skipped"),
        (["--timeout", "0"], "timeout"),
        (["--tolerance", "inf"], "tolerance"),
        (["--temperature", "1"], "--temperature"),
    ],
)
def test_a_mistake_gets_one_line_before_the_model_loads(cli, monkeypatch, arguments, message):
    monkeypatch.delattr(flags.Setup, "load")
    status, output, error = cli(*arguments)
    assert (status, output, error.count("\n"), message in error) == (2, "", 1, True)


def test_list_needs_no_model(cli, monkeypatch):
    monkeypatch.delattr(flags.Setup, "load")
    assert [line.split()[0] for line in cli("--list")[1].splitlines()] == list(list_checks())
