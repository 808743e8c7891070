"""Times the native engine beside transformers and vLLM on a GPU. Markdown goes to stdout, progress to stderr."""

import argparse
import importlib.util
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu.lineup import Lineup
from benchmarks.gpu.machine import describe_gpu
from benchmarks.gpu.shapes import SHAPES, write_checkpoint
from benchmarks.report import as_markdown
from benchmarks.results import NATIVE, Results, save
from framework.apps.bench.cpu import cpu_name
from framework.backend import available_cores


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "llama-3-8b", "qwen3-moe"])
    parser.add_argument("--rounds", type=int, default=1, help="timed runs of each row (default: %(default)s)")
    parser.add_argument(
        "--patience",
        type=float,
        default=2.5,
        help="stop transformers' batches at this multiple of the native engine's time; 0 never does (default: 2.5)",
    )
    parser.add_argument("--vllm-python", type=Path, metavar="PATH", help="default: this Python, if it has vLLM")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the benchmark itself")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement, to FILE-SHAPE.json")
    args = parser.parse_args()
    if args.rounds < 1 or args.patience < 0:
        parser.error("--rounds must be at least 1, and --patience at least 0")
    if args.vllm_python and not args.vllm_python.is_file():
        parser.error(f"--vllm-python: no such file: {args.vllm_python}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: no such folder: {args.json.parent}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    if args.vllm_python is None and importlib.util.find_spec("vllm"):
        args.vllm_python = Path(sys.executable)
    return args


def race_on(shape: str, args: argparse.Namespace) -> Results:
    name, bandwidth = describe_gpu(args.device)
    command = shlex.join(["python", "-m", "benchmarks.gpu", *sys.argv[1:]])
    machine = f"{name} and {cpu_name()}"
    results = Results(model=shape, cpu=machine, threads=available_cores(), command=command, trials_model=shape)

    def keep() -> None:
        if args.json:
            save(args.json.with_name(f"{args.json.stem}-{shape}.json"), results)

    print(f"{shape}: writing the checkpoint", file=sys.stderr)
    try:
        with tempfile.TemporaryDirectory(prefix="framework-benchmark-") as folder:
            token_bytes = write_checkpoint(SHAPES[shape], Path(folder))
            lineup = Lineup(Path(folder), args.device, results, args.rounds, args.patience, keep)
            lineup.run(bandwidth, token_bytes, args.vllm_python and args.vllm_python.absolute())
    finally:
        if results.rows:
            print(f"{as_markdown(results)}\n", flush=True)
    keep()
    return results


def main() -> None:
    args = parse_arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` ends the workers too
    try:
        rows = [row for shape in args.shapes for row in race_on(shape, args).rows]
    except KeyboardInterrupt:
        sys.exit("interrupted")
    if any(entry.error for row in rows for entry in row.entries if entry.engine == NATIVE):
        sys.exit("error: the native engine failed; its log is above")


if __name__ == "__main__":
    main()
