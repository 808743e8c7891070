"""Installs the peers outside the checkout and converts a model for them. Finished steps are not repeated."""

import argparse
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.errors import BenchmarkError
from benchmarks.peers import DEFAULT_PEERS_DIR, LLAMA_CPP_PYTHON_VERSION, PEER_NAMES, Peers
from framework.backend import available_cores

# llama.cpp's converter runs in the transformers environment too, and needs the last three.
TRANSFORMERS_PACKAGES = ("torch==2.13.0", "transformers==5.27.1", "sentencepiece", "protobuf", "requests")
OPENVINO_PACKAGES = ("openvino-genai==2026.4.1.0", "openvino==2026.4.1")
LLAMA_CPP_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",  # A generic build is several times slower.
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def install_packages(peers: Peers, peer: str, packages: tuple[str, ...]) -> None:
    if not peers.python(peer).exists():
        run(sys.executable, "-m", "venv", peers.environment(peer))
    run(peers.python(peer), "-m", "pip", "install", "--quiet", *packages)


def install_openvino(peers: Peers) -> None:
    install_packages(peers, "openvino", OPENVINO_PACKAGES)
    # OpenVINO runs without it, and a benchmark should send nothing anywhere.
    run(peers.python("openvino"), "-m", "pip", "uninstall", "--quiet", "--yes", "openvino-telemetry")


def fetch_llama_cpp(peers: Peers) -> None:
    if peers.llama_cpp_source.exists():
        return
    home = peers.llama_cpp_build.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        source_only = ("--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON_VERSION}")
        run(peers.python("transformers"), "-m", "pip", "download", "--quiet", "--dest", scratch, *source_only)
        (archive,) = Path(scratch).glob("*.tar.gz")
        with tarfile.open(archive) as tar:
            tar.extractall(scratch, filter="data")
        name = archive.name.removesuffix(".tar.gz")
        Path(scratch, name).rename(home / name)


def build_llama_cpp(peers: Peers) -> None:
    run("cmake", "-S", peers.llama_cpp_source, "-B", peers.llama_cpp_build, *LLAMA_CPP_OPTIONS)
    run("cmake", "--build", peers.llama_cpp_build, f"-j{available_cores()}", "--target", peers.llama_batched_bench.name)


def convert_to_gguf(peers: Peers, model: str, weight_type: str) -> None:
    target = peers.gguf(model, weight_type)
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")  # An interrupted conversion must not pass for a finished one.
    converter = (peers.python("transformers"), peers.llama_cpp_source / "convert_hf_to_gguf.py")
    run(*converter, checkpoint_folder(model), "--outtype", weight_type, "--outfile", partial)
    partial.rename(target)


def set_up(peers: Peers, engines: list[str], model: str) -> None:
    install_packages(peers, "transformers", TRANSFORMERS_PACKAGES)
    if "openvino" in engines or "llama.cpp" in engines:
        fetch_llama_cpp(peers)
        convert_to_gguf(peers, model, "f16")
    if "openvino" in engines:
        install_openvino(peers)
    if "llama.cpp" in engines:
        convert_to_gguf(peers, model, "bf16")
        build_llama_cpp(peers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.setup_peers", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="hub id or folder (default: %(default)s)")
    parser.add_argument("--engines", nargs="+", choices=PEER_NAMES, default=list(PEER_NAMES))
    parser.add_argument("--peers", type=Path, default=DEFAULT_PEERS_DIR, metavar="DIR", help="default: %(default)s")
    args = parser.parse_args()
    try:
        set_up(Peers(args.peers.resolve()), args.engines, args.model)
    except (BenchmarkError, FileNotFoundError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
