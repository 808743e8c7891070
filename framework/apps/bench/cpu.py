"""Facts about the CPU that belong beside every figure."""

import platform
from pathlib import Path

# Virtual machines often hide the CPU's model, and these instruction sets explain most differences between machines.
_TELLING_FLAGS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    details = [f"{name} {fields[name]}" for name in ("cpu family", "model", "CPU part") if name in fields]
    details += [flag for flag in _TELLING_FLAGS if flag in flags]
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(details)})" if details else name
