import contextlib

import pytest
from mock_openai import MockOpenAI

from framework import load_engine
from framework_remote import transport


@pytest.fixture(autouse=True)
def quick_and_keyless(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_BACKOFF", 0.005)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def keep():
    """Enters a server or an engine, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def hosted(keep):
    return keep(MockOpenAI())


@pytest.fixture
def connect(keep, hosted):
    """Loads an engine on the hosted mock, unless `base_url` says otherwise."""
    return lambda **options: keep(load_engine("echo", **{"base_url": hosted.url, **options}))


@pytest.fixture(scope="package")
def reference(folder):
    with load_engine(folder, "transformers") as engine:
        yield engine
