"""Tuning's choices on disk, beside Triton's compiled kernels. Whatever goes wrong here costs only the time to tune."""

import hashlib
import json
import logging
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
import triton

from framework_native.kernels.cuda.gpu import Gpu

logger = logging.getLogger("framework.native")


def path_for(gpu: Gpu, problem: object) -> Path:
    """One file for each choice, so that engines that load at once need no lock."""
    versions = [version("framework-infer"), torch.__version__, torch.version.cuda, triton.__version__]
    key = json.dumps([gpu.name, gpu.multiprocessors, versions, problem])
    return Path(triton.knobs.cache.dir, "framework-infer", hashlib.sha256(key.encode()).hexdigest())


def read(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="ascii").splitlines()
    except (OSError, ValueError):
        return []


def write(path: Path, names: list[str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.write_text("".join(f"{name}\n" for name in names), encoding="ascii")
            partial.replace(path)
    except OSError as error:
        logger.info("the next load will tune its matmuls again: %s", error)
