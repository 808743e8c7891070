"""What the kit found."""

from collections import Counter
from typing import Literal, TypeAlias

from pydantic import computed_field

from framework.apps.reporting.display import printable
from framework.apps.reporting.records import EngineSummary, Record, Report

Status: TypeAlias = Literal["passed", "failed", "refused", "inexact", "skipped"]

_NAME_WIDTH = 26


class CheckResult(Record):
    name: str
    rule: str
    status: Status
    detail: str = ""

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        return f"{status:8} {self.name:{_NAME_WIDTH}} {printable(self.detail)}".rstrip()


class CheckReport(Report):
    format_version: Literal[1] = 1
    engine: EngineSummary
    tolerance: float
    results: list[CheckResult]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """No check failed, and at least one passed."""
        return not self.named("failed") and bool(self.named("passed"))

    def named(self, status: Status) -> list[str]:
        """The names of the checks that ended with `status`."""
        return [result.name for result in self.results if result.status == status]

    def summary(self) -> str:
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        return printable(f"{self.engine}: {tally}" + ("" if counts["passed"] else "; no check passed"))

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), "", self.summary()])
