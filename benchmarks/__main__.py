"""Times the native engine beside its peers, interleaved, and prints a Markdown report. Progress goes to stderr."""

import argparse
import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder, vocab_size
from benchmarks.errors import BenchmarkError, NotInstalledError
from benchmarks.machine import cpu_name
from benchmarks.memory import measure_native_memory
from benchmarks.peers import DEFAULT_PEERS_DIR, Peers
from benchmarks.race import Entry, race
from benchmarks.report import Report, as_json, as_markdown
from benchmarks.runner import Runner
from benchmarks.variants import ENGINES, NATIVE, Setup
from benchmarks.workloads import WORKLOADS, Workload
from framework.backend import available_cores


def engine_option(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="hub id or folder (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each workload (default: %(default)s)")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", type=Path, default=DEFAULT_PEERS_DIR, metavar="DIR", help="default: %(default)s")
    parser.add_argument(
        "-o",
        dest="options",
        type=engine_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the native engine; threads applies to the peers too",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    args = parser.parse_args()
    args.options = dict(args.options)
    args.threads = args.options.get("threads", available_cores())
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not isinstance(args.threads, int) or args.threads < 1:
        parser.error("threads must be a positive integer")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: no such folder: {args.json.parent}")
    return args


def benchmark(setup: Setup, engines: list[str], workloads: list[Workload], rounds: int) -> Report:
    vocabulary = vocab_size(checkpoint_folder(setup.model))
    installed: dict[str, dict[str, Runner]] = {}
    missing: dict[str, str] = {}
    for engine in engines:
        try:
            installed[engine] = ENGINES[engine](setup)
        except NotInstalledError as error:
            missing[engine] = str(error)
    if not installed:
        raise BenchmarkError("; ".join(f"{engine} is missing: {remedy}" for engine, remedy in missing.items()))
    entries = [
        Entry(engine, variant, workload, runner)
        for workload in workloads
        for engine, variants in installed.items()
        for variant, runner in variants.items()
    ]
    with ExitStack() as runners:
        for entry in entries:
            runners.enter_context(closing(entry.runner))
        versions = {engine: next(iter(variants.values())).version() for engine, variants in installed.items()}
        race(entries, rounds, vocabulary)
    has_peak_memory = NATIVE in installed and sys.platform == "linux"
    memory = measure_native_memory(setup, vocabulary) if has_peak_memory else None
    return Report(setup.model, cpu_name(), setup.threads, rounds, workloads, versions, missing, entries, memory)


def main() -> None:
    args = parse_arguments()
    setup = Setup(args.model, args.threads, Peers(args.peers.resolve()), args.options)
    workloads = [WORKLOADS[name] for name in dict.fromkeys(args.workloads)]
    try:
        report = benchmark(setup, args.engines, workloads, args.rounds)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    print(as_markdown(report))
    if args.json:
        args.json.write_text(as_json(report))


if __name__ == "__main__":
    main()
