"""`load_engine`: choosing a backend, and loading an engine from it."""

import difflib
import logging
import os
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from framework.contract.errors import InvalidRequestError, LoadError, UnsupportedError, one_line, unknown_name
from framework.plugins.discovery import installed_plugins
from framework.plugins.hooks import Backend
from framework.plugins.registry import installed_backends

if TYPE_CHECKING:
    from framework.runtime.engine import InferEngine

logger = logging.getLogger(__name__)


def load_engine(
    model: Any,
    backend: str = "auto",
    *,
    backend_options: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> "InferEngine":
    """Loads a hub id, a folder, a GGUF file or a model in memory.

    `backend_options[name]` applies only if that backend runs.
    """
    backends = installed_backends()
    own_options = {} if backend_options is None else backend_options
    if not isinstance(own_options, Mapping) or not all(isinstance(each, Mapping) for each in own_options.values()):
        raise InvalidRequestError("backend_options must map each backend's name to a dict of its options")
    if backend == "auto" and options.get("base_url") is not None:
        logger.info("using the openai backend")
        backend = "openai"
    if backend != "auto" and backend not in backends:
        if problem := dict(installed_plugins().problems).get(backend):
            raise LoadError(f"the {backend} plugin failed to load: {problem}")
        raise InvalidRequestError(unknown_name("backend", str(backend), backends))
    for name in own_options.keys() - backends.keys():  # a script may have options for backends on other machines
        if difflib.get_close_matches(str(name), backends):
            logger.warning("backend_options has an %s", unknown_name("backend", str(name), backends))

    def load(name: str) -> "InferEngine":
        from framework.runtime.fingerprint import ModelOrigin, note_load  # slow to import

        given = {**options, **own_options.get(name, {})}
        origin = ModelOrigin(model, is_copied=backends[name].copies_weights)
        engine = _constructor(backends[name])(model, **given)
        note_load(engine, name, origin, given)
        return cast(
            "InferEngine", engine
        )  # a plugin may subclass BaseInferEngine; the annotation serves the usual case

    if backend != "auto":
        return load(backend)

    ranked = sorted((-each.auto_priority, name) for name, each in backends.items() if each.auto_priority is not None)
    refusals: list[str] = []
    for _, name in ranked:
        if backends[name].copies_weights and not isinstance(model, str | os.PathLike):
            continue
        try:
            engine = load(name)
        except UnsupportedError as error:
            refusals.append(f"{name}: {error}")
        except InvalidRequestError as error:
            if not refusals:
                raise
            raise InvalidRequestError(f"{error} (on {name}, after {'; '.join(refusals)})") from None
        else:
            why = f" ({'; '.join(refusals)})" if refusals else ""
            logger.log(logging.WARNING if refusals else logging.INFO, "using the %s backend%s", name, why)
            return engine
    raise UnsupportedError(f"no backend can run this model ({'; '.join(refusals) or 'none is installed'})")


def _constructor(backend: Backend) -> Any:
    if not isinstance(backend.engine, str):
        return backend.engine
    try:
        return pkgutil.resolve_name(backend.engine)
    except Exception as error:
        raise LoadError(f"the {backend.name} backend failed to import: {one_line(error)}") from error
