"""Public data sets and API descriptions that are not in the repository. docs/contributing.md lists them."""

import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("FRAMEWORK_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))


def path_or_skip(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is not in the folder that FRAMEWORK_TEST_DATA names")
    return FOLDER / name
