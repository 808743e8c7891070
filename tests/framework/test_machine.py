import pytest

from framework.pipeline.loading import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(range(10_000, 10_008)), raising=False)

    return make


def test_a_v2_limit_on_an_ancestor_holds(container):
    limits = {"pod/memory.max": "1000\n", "pod/memory.stat": "anon 300\nfile 600\n", "pod/cpu.max": "250000 100000\n"}
    container("0::/pod/job\n", {**limits, "pod/job/memory.max": "max\n", "pod/job/cpu.max": "max 100000\n"})
    assert (machine.available_memory(), machine.available_cores()) == (700, 2)


def test_v1_limits_hold(container):
    memory = {"memory/memory.limit_in_bytes": "1000\n", "memory/memory.stat": "total_rss 100\ntotal_cache 800\n"}
    cpu = {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}
    container("4:memory:/hidden\n2:cpu,cpuacct:/hidden\n", memory | cpu)
    assert (machine.available_memory(), machine.available_cores()) == (900, 1)


def test_without_limits_cores_follow_affinity(container):
    container("2:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"})
    assert machine.available_cores() == 8
