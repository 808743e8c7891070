"""Facts about the CPU that belong beside every figure."""

from framework.apps.bench.cpu import cpu_name

__all__ = ["cpu_name"]
