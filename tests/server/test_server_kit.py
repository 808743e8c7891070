"""Our remote backends, against our own server."""

import pytest

from framework import load_engine
from framework.testing import check_engine

# These take hundreds of samples, so they run once for each route and not for each way of calling it.
_SAMPLED = ("temperature", "whole_vocabulary", "top_k", "top_p", "min_p", "sampling_order")
_CLIENTS = {
    "openai": ("openai", {}, _SAMPLED),
    "openai-text": ("openai", {"tokenizer": False, "server": "generic"}, ()),
    "openai-tokenizer": ("openai", {"server": "generic"}, _SAMPLED),
    "vllm": ("vllm", {}, _SAMPLED),
    "sglang": ("sglang", {}, ()),
    "tgi": ("tgi", {}, ()),
}


@pytest.mark.parametrize("client", _CLIENTS)
def test_a_remote_backend_passes_the_kit(served, folder, client):
    backend, options, skipped = _CLIENTS[client]
    with load_engine(folder, backend, base_url=served.url, **{"tokenizer": folder, **options}) as engine:
        report = check_engine(engine, skip=skipped, tolerance=0.001)
    print(report)
    assert report.ok, str(report)
    assert sum(result.status == "passed" for result in report.results) >= 30, str(report)
