"""Runs `framework-infer batch`, kills it at five random points, and lets it finish. Prints the rows at each kill.

Each run is a fork, so that torch is imported only once.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import pyarrow.parquet  # noqa: F401
from transformers import AutoTokenizer, LlamaConfig  # noqa: F401

import framework_native.engine  # noqa: F401
from framework.apps.cli import main

model, source, output = sys.argv[1:]
flags = ["--field", "question", "--max-tokens", "8", "--max-in-flight", "8", "-m", model, "-o", "threads=1"]
sys.argv[1:] = ["batch", source, output, *flags]


def rows():
    log = Path(output + ".job.jsonl")
    return log.read_bytes().count(b"\n") if log.exists() else 0


counts = []
for point in sorted(random.Random(0).sample(range(1, 160, 20), 5)):
    if not (child := os.fork()):
        sys.argv += ["--limit", str(point + 15)]  # so that it never finishes the job, however late the kill comes
        if (status := main()) == 0:
            signal.pause()
        os._exit(status)
    while rows() < point:
        assert os.waitpid(child, os.WNOHANG) == (0, 0), "the job ended by itself"
        time.sleep(0.003)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    counts.append(rows())
print(json.dumps(counts))
sys.exit(main())
