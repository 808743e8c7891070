"""Our remote backends, against our own server."""

import pytest

from framework import load_engine
from framework.testing import check_engine

_CLIENTS = {
    "openai-text": ("openai", {"tokenizer": False, "server": "generic"}),
    "openai-tokenizer": ("openai", {"server": "generic"}),
    "vllm": ("vllm", {}),
    "sglang": ("sglang", {}),
    "tgi": ("tgi", {}),
}


@pytest.mark.parametrize("client", _CLIENTS)
def test_a_remote_backend_passes_the_kit(served, folder, client):
    backend, options = _CLIENTS[client]
    with load_engine(folder, backend, base_url=served.url, **{"tokenizer": folder, **options}) as engine:
        report = check_engine(engine, tolerance=0.001)
    print(report)
    assert report.ok, str(report)
    assert sum(result.status == "passed" for result in report.results) >= 20, str(report)
