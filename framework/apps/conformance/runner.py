"""Running checks, each against a deadline."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from framework.apps.conformance.check import Check
from framework.apps.conformance.checks import CHECKS, pooling
from framework.apps.conformance.outcomes import Broken, Unobservable
from framework.apps.conformance.report import CheckReport, CheckResult, Status
from framework.apps.conformance.subject import Subject
from framework.apps.reporting.display import shortened
from framework.apps.reporting.records import EngineSummary
from framework.apps.reporting.rounding import tolerance_for
from framework.contract.base import BaseInferEngine
from framework.contract.errors import InvalidRequestError, UnsupportedError, one_line, unknown_name
from framework.runtime.bare import as_engine

DEFAULT_TIMEOUT = 300.0
_DETAIL_LENGTH = 600


def list_checks() -> dict[str, str]:
    """Each check's name and the rule it tests, in the order they run."""
    return {name: check.rule for name, check in CHECKS.items()}


def check_engine(
    engine: BaseInferEngine,
    *,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    tolerance: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    on_result: Callable[[CheckResult], object] | None = None,
) -> CheckReport:
    """Runs the kit on a loaded engine, and leaves it open. `timeout` is in seconds, for each check."""
    names = select(only, skip)
    runner = Runner(engine, tolerance, timeout)
    results = []
    for name in names:
        results.append(runner.run(name))
        if on_result is not None:
            on_result(results[-1])
    return CheckReport(engine=EngineSummary.of(engine), tolerance=runner.tolerance, results=results)


def select(only: Iterable[str], skip: Iterable[str]) -> list[str]:
    wanted, unwanted = ([names] if isinstance(names, str) else list(names) for names in (only, skip))
    for name in [*wanted, *unwanted]:
        if name not in CHECKS:
            raise InvalidRequestError(unknown_name("check", str(name), CHECKS))
    names = [name for name in CHECKS if name in (wanted or CHECKS) and name not in unwanted]
    if not names:
        raise InvalidRequestError("every check is skipped")
    return names


def require_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidRequestError(f"timeout must be a number of seconds above 0, not {timeout!r:.60}")


class Runner:
    def __init__(self, engine: BaseInferEngine, tolerance: float | None, timeout: float) -> None:
        require_timeout(timeout)
        self.engine = as_engine(engine)
        self._tolerance = tolerance if tolerance is None else tolerance_for(tolerance)
        self._timeout = timeout
        self._facts: dict[Hashable, Any] = {}
        self._dead_since: str | None = None

    @property
    def tolerance(self) -> float:
        """As given, or as the checks so far have settled it."""
        return float(self._facts.get("tolerance", tolerance_for(self._tolerance, self.engine)))

    def run(self, name: str) -> CheckResult:
        check = CHECKS[name]
        status: Status
        if self._dead_since is not None:
            status, detail = "skipped", f"the engine has not answered since the {self._dead_since} check"
        elif self.engine.info.task not in (None, "generate") and check.run.__module__ != pooling.__name__:
            status, detail = "skipped", "the model does not generate"
        else:
            status, detail = self._within_deadline(check)
            # Otherwise a dead or hung engine would take the blame, and the whole timeout, for every later check.
            if status == "failed" and self._within_deadline(_ALIVE)[0] == "failed":
                self._dead_since = name
        return CheckResult(name=name, rule=check.rule, status=status, detail=shortened(detail, _DETAIL_LENGTH))

    def _within_deadline(self, check: Check) -> tuple[Status, str]:
        subject = Subject(self.engine, self._tolerance, self._facts, check.options)
        outcomes: list[tuple[Status, str]] = []
        # A thread of its own also lets a check start an event loop when the caller is inside one.
        thread = threading.Thread(target=lambda: outcomes.append(_outcome(check, subject)), daemon=True)
        thread.start()
        try:
            thread.join(min(self._timeout, threading.TIMEOUT_MAX))
            return outcomes[0] if outcomes else ("failed", f"it did not finish within {self._timeout:g} s")
        finally:
            subject.abandoned = True


def _outcome(check: Check, subject: Subject) -> tuple[Status, str]:
    try:
        check.run(subject)
    except Unobservable as reason:
        return "skipped", str(reason)
    except UnsupportedError as error:
        return "refused", one_line(error)
    except Broken as reason:
        if subject.inexact:
            return "inexact", f"{', '.join(sorted(subject.inexact))} is listed as inexact: {reason}"
        return "failed", str(reason)
    except BaseException as error:  # a plugin may raise anything, SystemExit included
        return "failed", f"it raised {one_line(error)}"
    return "passed", ""


def _answer_once(subject: Subject) -> None:
    subject.ask(subject.prompts[0], max_tokens=1)


_ALIVE = Check("alive", "The engine still answers.", _answer_once, frozenset())
