"""How much of this machine the process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from framework.contract.errors import LoadError

if TYPE_CHECKING:
    import torch

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups, v1 and v2, with their ancestors: the tightest limit among them holds."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / (controllers and controller) / group for group in (own, *own.parents))


def available_memory() -> int:
    """Bytes that can still be allocated without swapping or passing a container's limit."""
    import psutil

    available = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # Cached files do not count: the system gives them up when asked.
            held = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")
            available.append(int(limit) - sum(int(usage.get(kind, 0)) for kind in held))
    return max(0, min(available))


def available_cores() -> int:
    """Physical cores within the affinity mask and the container's quota. Sibling threads share one multiplier."""
    import psutil

    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _groups("cpu"):
        quota = (
            _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        ).split()
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def _format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def require_memory(needed: int, what: str, advice: str) -> None:
    """Fails with a message now, where the system would end the process without one later."""
    available = available_memory()
    if needed > available:
        amounts = f"{_format_bytes(needed)} needed, {_format_bytes(available)} available"
        raise LoadError(f"not enough memory for {what}: {amounts}; {advice}")


def torch_dtype(name: str, saved: "torch.dtype", device: "torch.device | str") -> "torch.dtype":
    """What the option `dtype` means for a module that torch's own operators run."""
    import torch

    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    # On a CPU without instructions for them, 16-bit matmuls are several times slower than float32.
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return saved if torch.device(device).type != "cpu" or (saved == torch.bfloat16 and has_bf16) else torch.float32
