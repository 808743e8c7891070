"""The conformance kit: it tests what an engine does, whatever it declares. Importing it does not import pytest."""

from framework.testing.report import CheckReport, CheckResult
from framework.testing.runner import check_engine, list_checks
from framework.testing.suite import ConformanceSuite

__all__ = ["CheckReport", "CheckResult", "ConformanceSuite", "check_engine", "list_checks"]
