"""Hides any GPU and puts Triton under its interpreter, unless FRAMEWORK_TEST_GPU=1 asks for the real thing."""

import importlib.util
import os

REAL_GPU = os.environ.get("FRAMEWORK_TEST_GPU") == "1"
HAS_KERNELS = all(map(importlib.util.find_spec, ("triton", "xformers")))
# Both are read as kernels are defined, and Triton defines some of its own when it is imported.
INTERPRETED = {"TRITON_INTERPRET": "1", "XFORMERS_ENABLE_TRITON": "1"}

if not REAL_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.update(INTERPRETED)
