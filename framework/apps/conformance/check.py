"""What a check is."""

from collections.abc import Callable
from dataclasses import dataclass

from framework.apps.conformance.subject import Subject


@dataclass(frozen=True)
class Check:
    name: str
    rule: str
    run: Callable[[Subject], None]
    options: frozenset[str]  # a response that lists one of these as inexact was never promised to keep the rule


def check(rule: str, *options: str) -> Callable[[Callable[[Subject], None]], Check]:
    return lambda run: Check(run.__name__, rule, run, frozenset(options))
