"""`run.py record FORMAT...` makes the files beside it. `run.py MODEL FORMAT...` checks a real model."""

import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import load_file, save_file

sys.path.append(str(Path(__file__).parents[2] / "support"))
import quantised
import tiny
from checks import bits, logprobs_of, oracle_logprobs
from runners import driver
from writers import WRITERS

from framework import InferRequest, load_engine

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Rivers run to the sea, and " * 8]
GREEDY = {"temperature": 0, "max_tokens": 24, "logprobs": True, "ignore_eos": True}


def record(name, folder):
    values = WRITERS[name](tiny.save(folder / "source", quantised.base_model().bfloat16()), folder / "out", 32)
    saved = {key: each for file in folder.glob("out/*.safetensors") for key, each in load_file(file).items()}
    kept = {key: each for key, each in saved.items() if key.startswith(quantised.MODULES)}
    kept |= {f"{module}.sums": quantised.sums(values[module]) for module in quantised.MODULES}
    settings = json.loads((folder / "out/config.json").read_text())["quantization_config"]
    save_file(kept, quantised.RECORDINGS / f"{name}.safetensors", {"quantization_config": json.dumps(settings)})


def run_native(folder, source):
    """In a process of its own. Memory is counted without the tokenizer, after a first load has imported everything."""
    with driver(tiny.save(folder / "tiny")):
        pass
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    with driver(folder, dtype="float32"):
        resident = psutil.Process().memory_info().rss - before
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 - before
    requests = [InferRequest(prompt=each) for each in PROMPTS]
    with load_engine(folder, "native", dtype="float32", tokenizer=source, enable_prefix_caching=False) as engine:
        together = engine.infer(requests, GREEDY, use_tqdm=False)
        alone = [engine.infer([each], GREEDY, use_tqdm=False)[0] for each in requests]
        return together, list(map(bits, together)) == list(map(bits, alone)), resident, peak


def compare(name, folder, source):
    values = WRITERS[name](source, folder, 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    saved = {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}
    floats = {key: each for key, each in saved.items() if key.rpartition(".")[0] not in values}
    model.load_state_dict(floats | {f"{module}.weight": each for module, each in values.items()}, strict=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        responses, same, resident, peak = process.submit(run_native, folder, source).result()
    gap = max((logprobs_of(each) - oracle_logprobs(model, each)).abs().max() for each in responses)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    memory = f"{size / 1e6:.0f} MB, resident {resident / size:.2f}x, peak {peak / size:.2f}x"
    print(f"{name}: gap {gap:.1e}, same bits {same}, {memory}, {responses[0].text!r:.30}", flush=True)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            record(each, Path(scratch)) if sys.argv[1] == "record" else compare(each, Path(scratch), sys.argv[1])
