import faulthandler
import gc
import signal
from unittest import mock

import gpu_environment  # noqa: F401 (before torch and Triton are imported)
import pytest
import tiny
import transformers
from hypothesis import settings

from framework import load_engine
from framework_remote.endpoint import Endpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
# A background job starts with Ctrl-C ignored, and tests that send it would wait in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    slow = ("test_packaging.py", "test_neon.py", "/real/", "/gpu/", "/ray_backend/")
    items.sort(key=lambda item: not any(part in item.nodeid for part in slow))


def pytest_collection_finish():
    """A full collection over torch and transformers stops every thread for longer than some tests' timeouts."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def never_hang():
    faulthandler.dump_traceback_later(900, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True, scope="session")
def only_loopback():
    make = Endpoint.__init__

    def on_loopback(self, url, options):
        assert url.startswith("http://127.0.0.1:"), "a test must not reach a backend's default address"
        make(self, url, options)

    with mock.patch.object(Endpoint, "__init__", on_loopback):
        yield


@pytest.fixture(scope="session")
def model():
    return tiny.random_model()


@pytest.fixture(scope="session")
def folder(tmp_path_factory, model):
    return tiny.save(tmp_path_factory.mktemp("llama"), model)


@pytest.fixture(scope="module", params=["native", "transformers"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def engine(folder, backend):
    with load_engine(folder, backend) as engine:
        yield engine
