"""The conformance kit: it tests what an engine does, whatever it declares. Importing it does not import pytest."""

from framework.apps.conformance.report import CheckReport, CheckResult
from framework.apps.conformance.runner import check_engine, list_checks
from framework.apps.conformance.suite import ConformanceSuite

__all__ = ["CheckReport", "CheckResult", "ConformanceSuite", "check_engine", "list_checks"]
