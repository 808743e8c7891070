"""The GGUF files that tests/gguf_files/convert.py made with llama.cpp's converter, and changed copies of them."""

import json
import zipfile
from pathlib import Path

import gguf
import numpy as np
import torch
from checks import ids, one

_ARCHIVE = zipfile.Path(Path(__file__).parents[1] / "gguf_files" / "converted.zip")
_EXPECTED = json.loads((_ARCHIVE / "expected.json").read_text())
LOGPROBS = {name: torch.tensor(values) for name, values in _EXPECTED["logprobs"].items()}
CHECKSUMS = _EXPECTED["checksums"]


def checksums(tensors):
    """Of each matrix. They change with the order of its rows or its columns."""

    def factors(count):
        return torch.arange(1, count + 1).double().sin()

    return {
        key.replace("language_model.", ""): round(float(factors(len(each)) @ each.double() @ factors(len(each.T))), 4)
        for key, each in tensors.items()
        if each.ndim == 2
    }


def extract(name, folder, file="model.gguf"):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_bytes((_ARCHIVE / f"{name}.gguf").read_bytes())
    return folder / file


def logprobs(engine):
    response = one(engine, ids(_EXPECTED["prompt"]), max_tokens=1, prompt_logprobs=0)
    return torch.tensor([entry.logprob for entry in response.prompt_logprobs[1:]])


def rewrite(source, target, metadata=None, change=lambda name, data: (data, None), **settings):
    """None in `metadata` removes a key. `change` gives a tensor's data and any quantised type, or None to drop it."""
    reader = gguf.GGUFReader(source)
    fields = {name: each for name, each in reader.fields.items() if not name.startswith("GGUF.")}
    values = {name: each.contents() for name, each in fields.items()} | (metadata or {})
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **settings)
    for name, value in values.items():
        if value is not None:
            kind = fields[name].types[0] if name in fields else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
    for tensor in reader.tensors:
        if changed := change(tensor.name, np.array(tensor.data)):
            writer.add_tensor(tensor.name, changed[0], raw_dtype=changed[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantising(type_name, widened=False):
    """A `change` for every float16 matrix whose rows are whole blocks. `widened` stores the same values in float32."""
    kind = gguf.GGMLQuantizationType[type_name]

    def change(name, data):
        if data.dtype != np.float16 or data.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            return data, None
        packed = gguf.quantize(data.astype(np.float32), kind)
        return (gguf.dequantize(packed, kind), None) if widened else (packed, kind)

    return change
