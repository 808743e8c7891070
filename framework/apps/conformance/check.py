"""What a check is, and the ways it can end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from framework.apps.conformance.subject import Subject


class Broken(Exception):
    """The engine broke the rule."""


class Drift(Broken):
    """Two runs that should match did not, and there are no logprobs to say whether rounding is why."""


class Unobservable(Exception):
    """This engine and model give no way to tell."""


class NearTie(Unobservable):
    """Two runs parted where the logprobs show that rounding could decide."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Broken(otherwise)


@dataclass(frozen=True)
class Check:
    name: str
    rule: str
    run: Callable[["Subject"], None]
    options: frozenset[str]  # a response that lists one of these as inexact was never promised to keep the rule


def check(rule: str, *options: str) -> Callable[[Callable[["Subject"], None]], Check]:
    return lambda run: Check(run.__name__, rule, run, frozenset(options))
