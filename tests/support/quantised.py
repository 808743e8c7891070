"""Tiny quantised checkpoints."""

import json
from pathlib import Path

import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

RECORDINGS = Path(__file__).parents[1] / "native" / "quantised"
RECORDED = sorted(file.stem for file in RECORDINGS.glob("*.safetensors"))
MODULES = ("model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj")


def base_model():
    """Groups of 64 inputs, and blocks of 64 by 64, leave a part over."""
    return tiny.random_model(hidden_size=64, intermediate_size=288, num_hidden_layers=1)


def sums(values):
    """Of each row and each column, with a different factor for every term. They stand for the matrix."""
    rows, columns = (torch.arange(1, side + 1).double().sin() for side in values.shape)
    return torch.cat([values.double() @ columns, rows @ values.double()]).float()


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def save_recorded(folder, name):
    """With `MODULES` as a tool quantised them. Returns the `sums` of what that tool dequantised them to."""
    file = RECORDINGS / f"{name}.safetensors"
    with safe_open(file, "pt") as recording:
        settings = json.loads(recording.metadata()["quantization_config"])
    recorded = load_file(file)
    expected = {module: recorded.pop(f"{module}.sums") for module in MODULES}

    def replace(tensors):
        for module in MODULES:
            del tensors[f"{module}.weight"]
        tensors |= recorded

    rewrite(tiny.save(folder, base_model()), replace)
    tiny.edit_config(folder, quantization_config=settings)
    return expected
