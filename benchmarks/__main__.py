"""Times the native engine beside its peers, interleaved, and prints a Markdown report. Progress goes to stderr."""

import argparse
import json
import re
import shlex
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError, NotInstalledError
from benchmarks.machine import cpu_name
from benchmarks.memory import measure_native_memory
from benchmarks.peers import DEFAULT_PEERS_DIR, PEER_NAMES, RANDOM_1B, Peers
from benchmarks.race import Heat, Lane, Race, Rules
from benchmarks.report import as_markdown
from benchmarks.results import NATIVE, Entry, Results, RowResult, save
from benchmarks.rows import ROWS, Row
from benchmarks.tasks import Tasks
from benchmarks.trials import Trials
from benchmarks.variants import Setup
from framework.apps.bench.texts import DATA_FLAGS, Texts
from framework.backend import available_cores
from framework.contract.errors import InferError

_ENGINES, _MEMORY = [NATIVE, *PEER_NAMES], "memory"


def engine_option(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--model", default=DEFAULT_MODEL, help=f"hub id, folder or {RANDOM_1B}{default}")
    add("--engines", nargs="+", choices=_ENGINES, default=_ENGINES)
    add("--workloads", nargs="+", choices=[*ROWS, _MEMORY], default=[*ROWS, _MEMORY], help="they run in this order")
    add("--chat-data", type=Path, metavar="FILE", help="MT-Bench's questions")
    add("--eval-data", type=Path, metavar="FILE", help="GSM8K's problems")
    add("--rounds", type=int, default=5, help=f"timed runs of each row; 0 runs only the trials{default}")
    add("--slow-rounds", type=int, help="the same for long, chat, eval and queue (default: --rounds)")
    add(
        "--skip-below",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="in long, chat and eval, a peer with less of the best peer's trial is reported by its trial alone",
    )
    add(
        "--drop-below",
        type=float,
        default=0.6,
        metavar="SHARE",
        help=f"a peer with less of the best peer's first round runs no more rounds{default}",
    )
    add("--without", type=pattern, metavar="REGEX", help="leave out variants whose 'ROW ENGINE VARIANT' holds a match")
    add("--trials-of", metavar="MODEL", help="take the peers' settings from this model's trials, and run none")
    add("--peers", type=Path, default=DEFAULT_PEERS_DIR, metavar="DIR", help=default)
    add(
        "-o",
        dest="options",
        type=engine_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the native engine; threads applies to the peers too",
    )
    add("--json", type=Path, metavar="FILE", help="also write every measurement here, as it comes")
    args = parser.parse_args()
    args.options = dict(args.options)
    args.threads = args.options.get("threads", available_cores())
    args.slow_rounds = args.rounds if args.slow_rounds is None else args.slow_rounds
    if min(args.rounds, args.slow_rounds) < 0:
        parser.error("rounds cannot be negative")
    if not (0 <= args.skip_below <= 1 and 0 <= args.drop_below <= 1):
        parser.error("a share lies between 0 and 1")
    if not isinstance(args.threads, int) or args.threads < 1:
        parser.error("threads must be a positive integer")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: no such folder: {args.json.parent}")
    return args


def line_up(
    name: str, setup: Setup, engines: list[str], without: re.Pattern[str] | None = None, rows: Mapping[str, Row] = ROWS
) -> Heat:
    row = rows[name]
    result = RowResult(name=name, units=row.units, targets=dict(row.targets))
    if setup.texts.lacks(row.workload):
        result.missing["the data"] = f"give {DATA_FLAGS[row.workload.name]}"
        return Heat(row, result, [])
    lanes = []
    for engine, make in {NATIVE: row.native, **row.references}.items() if NATIVE in engines else ():
        try:
            lanes.append(Lane(Entry(engine=engine), make(setup)))
        except NotInstalledError as error:
            result.missing[engine] = str(error)
    for peer in filter(engines.__contains__, row.peers):
        try:
            for variant, runner in row.peers[peer](setup, row.workload).items():
                if not (without and without.search(f"{name} {peer} {variant}")):
                    lanes.append(Lane(Entry(engine=peer, variant=variant, is_peer=True), runner))
        except NotInstalledError as error:
            result.missing[peer] = str(error)
    result.entries = [lane.entry for lane in lanes]
    return Heat(row, result, lanes)


def benchmark(args: argparse.Namespace, results: Results) -> None:
    def keep() -> None:
        if args.json:
            save(args.json, results)

    texts = Texts.read(args.chat_data, args.eval_data)
    setup = Setup(args.model, args.threads, Peers(args.peers.resolve()), args.options, texts)
    tasks = Tasks(setup.folder, texts)
    heats = [line_up(name, setup, args.engines, args.without) for name in dict.fromkeys(args.workloads) if name in ROWS]
    results.rows = [heat.result for heat in heats]
    rules = Rules(args.rounds, args.slow_rounds, args.skip_below, args.drop_below, not args.trials_of)
    Race(rules, Trials(setup.peers.trials, results.cpu, args.threads, results.trials_model), tasks.draw, keep).run(
        heats
    )
    if _MEMORY in args.workloads and NATIVE in args.engines and args.rounds and sys.platform == "linux":
        results.memory = measure_native_memory(setup)
        keep()


def main() -> None:
    args = parse_arguments()
    results = Results(
        model=args.model,
        cpu=cpu_name(),
        threads=args.threads,
        command=shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        trials_model=args.trials_of or args.model,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` ends the workers too
    try:
        benchmark(args, results)
    except (BenchmarkError, InferError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        if results.rows:
            print(as_markdown(results))
    if not all(any(entry.rounds or entry.trial for entry in row.entries) for row in results.rows) and args.rounds:
        sys.exit("error: some rows have no figure")


if __name__ == "__main__":
    main()
