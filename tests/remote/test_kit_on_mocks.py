import pytest
from mock_sglang import MockSGLang
from mock_tgi import MockTGI

from framework import load_engine
from framework.testing import check_engine

# These take hundreds of whole replies, on which the kind of stream has no bearing.
SAMPLED = ("temperature", "whole_vocabulary", "top_k", "top_p", "sampling_order")


@pytest.mark.parametrize(
    ("flags", "skipped"),
    [({}, ()), ({"deterministic": False, "incremental": True}, SAMPLED)],
    ids=["seeded", "incremental"],
)
def test_sglang(folder, keep, flags, skipped):
    engine = keep(load_engine(folder, "sglang", base_url=keep(MockSGLang(folder, **flags)).url))
    report = check_engine(engine, skip=skipped, tolerance=0.01)
    print(report)
    assert report.ok, str(report)


def test_tgi(folder, keep):
    report = check_engine(keep(load_engine(folder, "tgi", base_url=keep(MockTGI(folder)).url)), tolerance=0.01)
    print(report)
    assert report.ok, str(report)
