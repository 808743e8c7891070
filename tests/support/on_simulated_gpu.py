"""Runs framework-infer with this script's arguments, on the simulated GPU."""

import sys

import gpu_environment  # noqa: F401 (before Triton is imported)
import simulated_gpu

from framework.apps.cli import main

with simulated_gpu.installed():
    sys.exit(main())
