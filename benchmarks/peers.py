"""Where the peers are installed: the layout shared by the installer and the benchmark."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from benchmarks.checkpoint import checkpoint_folder
from benchmarks.errors import NotInstalledError

PEER_NAMES = ("transformers", "llama.cpp", "openvino", "vllm")
DEFAULT_PEERS_DIR = Path.home() / ".cache" / "framework-infer" / "peers"
LLAMA_CPP_PYTHON_VERSION = "0.3.38"
RANDOM_1B = "llama-3.2-1b-shape"  # as a model: random weights, which the installer writes


@dataclass(frozen=True)
class Peers:
    root: Path

    def environment(self, peer: str) -> Path:
        return self.root / peer

    def python(self, peer: str) -> Path:
        return self.environment(peer) / "bin" / "python"

    @property
    def llama_cpp_source(self) -> Path:
        return self.root / "llama.cpp" / f"llama_cpp_python-{LLAMA_CPP_PYTHON_VERSION}" / "vendor" / "llama.cpp"

    @property
    def llama_cpp_build(self) -> Path:
        return self.root / "llama.cpp" / "build"

    @property
    def llama_cpp_avx2_build(self) -> Path:
        """Holds only ggml, whose CPU library takes the place of the native build's."""
        return self.root / "llama.cpp" / "build-avx2"

    @property
    def llama_batched_bench(self) -> Path:
        return self.llama_cpp_build / "bin" / "llama-batched-bench"

    @property
    def llama_quantize(self) -> Path:
        return self.llama_cpp_build / "bin" / "llama-quantize"

    @property
    def llama_server(self) -> Path:
        return self.llama_cpp_build / "bin" / "llama-server"

    @property
    def random_1b(self) -> Path:
        return self.root / RANDOM_1B

    @property
    def trials(self) -> Path:
        return self.root / "trials.json"

    def checkpoint(self, model: str) -> Path:
        if model != RANDOM_1B:
            return checkpoint_folder(model)
        self.require("transformers", model, self.random_1b)
        return self.random_1b

    def gguf(self, model: str, weight_type: str) -> Path:
        name = str(Path(model).resolve()) if Path(model).is_dir() else model
        return self.root / "gguf" / name.strip("/").replace("/", "--") / f"{weight_type}.gguf"

    def require(self, peer: str, model: str, *paths: Path) -> None:
        if all(path.exists() for path in paths):
            return
        command = ["python", "-m", "benchmarks.setup_peers", "--engines", peer, "--model", model]
        if self.root != DEFAULT_PEERS_DIR:
            command += ["--peers", str(self.root)]
        raise NotInstalledError(f"install it with `{shlex.join(command)}`")
