"""The ways in which a check can end, other than by passing."""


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
