"""The libraries that only some formats need."""

import importlib
from typing import Any

from framework.contract.errors import missing_extra


def import_extra(module: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing_extra(needed_by, "parquet" if module.startswith("pyarrow") else "data") from None
