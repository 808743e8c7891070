"""The three shortest workloads, for scripts that compare the native engine with itself."""

from framework.apps.bench import workloads
from framework.apps.bench.workloads import Workload

__all__ = ["WORKLOADS", "Workload"]

WORKLOADS = {name: workloads.WORKLOADS[name] for name in ("decode", "prefill", "batch")}
