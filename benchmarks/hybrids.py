"""Races native against llama.cpp on random weights in the shapes of Qwen3.5, most of whose layers are recurrent."""

import argparse
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.__main__ import line_up, pattern
from benchmarks.errors import BenchmarkError, NotInstalledError
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.machine import cpu_name
from benchmarks.peers import DEFAULT_PEERS_DIR, Peers
from benchmarks.race import Race, Rules
from benchmarks.report import as_markdown
from benchmarks.results import NATIVE, Results
from benchmarks.rows import BEST_PEER, ROWS
from benchmarks.setup_peers import convert_to_gguf, fetch_llama_cpp, write_random_model
from benchmarks.tasks import Tasks
from benchmarks.trials import Trials
from benchmarks.variants import Setup, Variants
from framework.apps.bench.texts import Texts
from framework.apps.bench.workloads import Workload
from framework.backend import available_cores

_SMALLEST = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "full_attention_interval": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    "tie_word_embeddings": True,
}
_MIXTURE = _SMALLEST | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 12}
_MIXTURE |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
SHAPES: Mapping[str, Mapping[str, Any]] = {
    "qwen3.5-0.8b": _SMALLEST | {"intermediate_size": 3584},
    "qwen3.5-mixture": _MIXTURE,  # half of that model's layers, with experts of Qwen3.5-35B-A3B's size
    "tiny": _MIXTURE | {"vocab_size": 49_152, "hidden_size": 64, "num_hidden_layers": 4},  # to try the benchmark itself
}
_TARGETS = {"decode": 1.3, "batch": 1.3, "prefill": 1.0}
_PEER = "llama.cpp"
_CONVERTER = Path(__file__).with_name("convert_random.py")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hybrids", description=__doc__)
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES][:2])
    add("--workloads", nargs="+", choices=_TARGETS, default=[*_TARGETS])
    add("--rounds", type=int, default=3, help=f"timed runs of each row{default}")
    add("--shorten", type=int, default=1, metavar="N", help="divide each workload's lengths by this")
    add("--types", nargs="+", choices=["f16", "bf16"], default=["f16", "bf16"], help="of llama.cpp's weights")
    add("--without", type=pattern, metavar="REGEX", help="leave out variants whose 'ROW ENGINE VARIANT' holds a match")
    add("--llama-cpp", type=Path, metavar="PROGRAM", help="a llama-batched-bench (default: the one setup_peers builds)")
    add("--threads", type=int, default=available_cores(), help=default)
    add("--peers", type=Path, default=DEFAULT_PEERS_DIR, metavar="DIR", help=f"keeps the models{default}")
    add("--prepare", action="store_true", help="only write the models")
    args = parser.parse_args()
    if min(args.rounds, args.shorten, args.threads) < 1:
        parser.error("--rounds, --shorten and --threads are at least 1")
    return args


def _prepare(peers: Peers, shape: str, weight_types: list[str]) -> Path:
    """Finished steps are not repeated."""
    folder, python = peers.root / f"{shape}-shape", Path(sys.executable)
    write_random_model(SHAPES[shape], folder)
    fetch_llama_cpp(peers, python)
    for weight_type in weight_types:
        convert_to_gguf(peers, [python, _CONVERTER], str(folder), weight_type, "--no-mtp")
    return folder


def _llama_cpp(args: argparse.Namespace, setup: Setup, _: Workload) -> Variants:
    program = args.llama_cpp or setup.peers.llama_batched_bench
    if not program.exists():
        raise NotInstalledError("give --llama-cpp, or run `python -m benchmarks.setup_peers --engines llama.cpp`")
    return {
        f"{weight_type}, flash attention {flash}": LlamaCpp(
            program,
            setup.peers.gguf(setup.model, weight_type),
            setup.threads,
            ("--flash-attn", flash),
            is_own_build=args.llama_cpp is None,
        )
        for weight_type in args.types
        for flash in ("on", "off")
    }


def _race(args: argparse.Namespace, peers: Peers, folder: Path) -> Results:
    command = shlex.join(["python", "-m", "benchmarks.hybrids", *sys.argv[1:]])
    conditions = f"{folder.name}, shortened {args.shorten}x, {args.llama_cpp or 'own build'}"
    results = Results(model=folder.name, cpu=cpu_name(), threads=args.threads, command=command, trials_model=conditions)
    setup = Setup(str(folder), args.threads, peers, {}, Texts.read(None, None))
    rows = {
        name: replace(
            ROWS[name],
            workload=ROWS[name].workload.shortened(args.shorten),
            targets={BEST_PEER: _TARGETS[name]},
            peers={_PEER: partial(_llama_cpp, args)},
            references={},  # the limit knows only Llama's shape
        )
        for name in args.workloads
    }
    heats = [line_up(name, setup, [NATIVE, _PEER], args.without, rows) for name in rows]
    results.rows = [heat.result for heat in heats]
    trials = Trials(peers.trials, results.cpu, args.threads, conditions)
    Race(Rules(args.rounds, args.rounds, 0, 0), trials, Tasks(folder, setup.texts).draw, lambda: None).run(heats)
    return results


def main() -> None:
    args = parse_arguments()
    peers, entries = Peers(args.peers.resolve()), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` ends the workers too
    try:
        folders = [_prepare(peers, shape, args.types) for shape in args.shapes]
        for folder in () if args.prepare else folders:
            print(as_markdown(results := _race(args, peers, folder)), end="\n\n", flush=True)
            entries += [entry for row in results.rows for entry in row.entries]
    except (BenchmarkError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
    if any(entry.error for entry in entries):
        sys.exit("error: an engine failed")


if __name__ == "__main__":
    main()
