"""Times the native engine beside transformers and vLLM on a GPU. Markdown goes to stdout, progress to stderr."""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.gpu.contest import ENGINES, INVARIANT, NATIVE, VLLM, Contest
from benchmarks.gpu.report import as_markdown
from benchmarks.gpu.shapes import SHAPES, write_checkpoint


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "llama-3-8b"])
    parser.add_argument("--rounds", type=int, default=1, help="turns of each engine (default: %(default)s)")
    parser.add_argument(
        "--patience",
        type=float,
        default=2.5,
        help="stop transformers' batch at this multiple of the native engine's time; 0 never does (default: 2.5)",
    )
    parser.add_argument("--vllm-python", type=Path, metavar="PATH", help="default: this Python, if it has vLLM")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the benchmark itself")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    args = parser.parse_args()
    if args.rounds < 1 or args.patience < 0:
        parser.error("--rounds must be at least 1, and --patience at least 0")
    if args.vllm_python and not args.vllm_python.is_file():
        parser.error(f"--vllm-python: no such file: {args.vllm_python}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: no such folder: {args.json.parent}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    return args


def describe_gpu() -> tuple[str, float]:
    """Its name, and its rated bytes a second: two transfers a clock, over the whole bus."""
    gpu = torch.cuda.get_device_properties(0)
    return gpu.name, 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8


def main() -> None:
    args = parse_arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"
    pythons = dict.fromkeys(ENGINES, Path(sys.executable))
    if args.vllm_python:
        pythons[VLLM] = args.vllm_python.absolute()
    elif importlib.util.find_spec("vllm") is None:
        del pythons[VLLM]
    name, bandwidth = describe_gpu() if args.device == "cuda" else ("CPU", None)
    print(f"# {name}\n" + ("" if VLLM in pythons else "\nvLLM is not installed; --vllm-python names one.\n"))

    measured = {}
    for shape in args.shapes:
        with tempfile.TemporaryDirectory(prefix="framework-benchmark-") as folder:
            token_bytes = write_checkpoint(SHAPES[shape], Path(folder))
            contest = Contest(Path(folder), SHAPES[shape]["vocab_size"], args.device, pythons, args.patience)
            measured[shape] = contest.run(args.rounds)
        print(as_markdown(shape, measured[shape], token_bytes, bandwidth), flush=True)
        if args.json:
            args.json.write_text(json.dumps({"device": name, "shapes": measured}, default=asdict, indent=1))
    if any(results[engine].error for results in measured.values() for engine in (NATIVE, INVARIANT)):
        sys.exit("error: the native engine failed; its log is above")


if __name__ == "__main__":
    main()
