"""Controllers as text: `majority-vote:n=8,sampler=(best-of-n:n=2)`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from framework import InvalidRequestError
from framework.backend import registered, unknown_name
from framework_scaffolding.controller import Controller, ControllerLike

MAX_SPEC_LENGTH = 16_384
MAX_SPEC_DEPTH = 8
_SECRETS = ("api_key", "extra_headers")  # a judge's options may hold them, and a server shows its engine's info


def installed_controllers() -> dict[str, type[Controller]]:
    """Of two with one name, the first stays, and bundled ones come first."""
    found: dict[str, type[Controller]] = {}
    kinds: list[Any] = registered("register_controllers", type(Controller))
    for kind in kinds:
        if issubclass(kind, Controller):
            found.setdefault(kind.name or kind.__name__, kind)
    return found


def as_controller(value: ControllerLike | str) -> ControllerLike:
    if isinstance(value, str):
        return parse_spec(value)
    if isinstance(value, type) or not callable(value):
        raise InvalidRequestError(f"a controller is a spec, a Controller object or a generator function: {value!r:.60}")
    return value


def parse_spec(spec: str) -> Controller:
    if len(spec) > MAX_SPEC_LENGTH:
        raise InvalidRequestError(f"the controller spec has {len(spec)} characters; the limit is {MAX_SPEC_LENGTH}")
    name, _, rest = (part.strip() for part in spec.partition(":"))
    known = installed_controllers()
    if name not in known:
        raise InvalidRequestError(unknown_name("controller", name, known))
    arguments: dict[str, Any] = {}
    for entry in _entries(rest) if rest else ():
        key, equals, text = (part.strip() for part in entry.partition("="))
        if not (key and equals):
            raise InvalidRequestError(f"{name} takes NAME=VALUE, not {entry!r:.60}; put a value with a comma in quotes")
        if (key := key.replace("-", "_")) in arguments:
            raise InvalidRequestError(f"{name} is given {key} twice")
        arguments[key] = _value(text)
    try:
        return known[name](**arguments)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{name}: {error}") from None


def _entries(text: str) -> Iterator[str]:
    """Splits at the commas that are outside brackets and double quotes."""
    start, depth, quoted, escaped = 0, 0, False, False
    for at, character in enumerate(text):
        if escaped or character == "\\":
            escaped = not escaped
        elif quoted or character == '"':
            quoted ^= character == '"'
        elif character == "," and depth == 0:
            yield text[start:at]
            start = at + 1
        elif (depth := depth + (character in "([{") - (character in ")]}")) > MAX_SPEC_DEPTH:
            raise InvalidRequestError(f"the controller spec nests more than {MAX_SPEC_DEPTH} deep")
    if depth or quoted:
        where = text[start:].partition("=")[0]
        raise InvalidRequestError(f"the controller spec has an unmatched bracket or quote in {where!r:.60}")
    yield text[start:]


def _value(text: str) -> Any:
    """JSON where it parses, otherwise the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def name_of(controller: object) -> str:
    if isinstance(controller, Controller):
        return controller.name or type(controller).__name__
    return str(getattr(controller, "__qualname__", type(controller).__qualname__))


def arguments_of(controller: object) -> dict[str, Any]:
    """As JSON that is the same in every process, so that a resumed job can tell whether its controller has changed."""
    return {key: _plain(value) for key, value in controller} if isinstance(controller, Controller) else {}


def _plain(value: object) -> Any:
    if isinstance(value, Controller):
        return {name_of(value): arguments_of(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if key not in _SECRETS}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return f"{getattr(value, '__module__', type(value).__module__)}:{name_of(value)}"
