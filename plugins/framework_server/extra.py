"""The packages that only the server needs."""

import importlib.util


def require_extra() -> None:
    from framework.backend import missing_extra

    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise missing_extra("the server", "server")
