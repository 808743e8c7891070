"""Works back from what llama.cpp's converter wrote to the config and tensors that transformers had saved."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from framework.contract.errors import UnsupportedError
from framework.pipeline.loading.gguf.header import Header
from framework.pipeline.loading.gguf.tensor import GgufTensor

_REQUIRED: Any = object()
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+(?:\.\w+)??)(\.weight|\.bias)?")

# As Llama's are called. {} is an expert's number.
_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_exps": f"mlp.experts.{{}}.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")},
}


class Translation:
    """A family's function fills `config`, and changes `tensors` and the names. Whatever it leaves unread is refused.

    Tensors are called by their kind, such as `attn_q`, which stands for the weight and the bias in every layer."""

    def __init__(self, architecture: str, header: Header) -> None:
        self.architecture = architecture
        self._unread = {
            name.removeprefix(f"{architecture}."): value
            for name, value in header.metadata.items()
            if name.startswith((f"{architecture}.", "prism."))  # the second are of weights that were rotated
        }
        self.tensors = dict(header.tensors)
        self.config: dict[str, Any] = {}
        # A key that ends in a suffix, as `attn_sinks.weight` does, gives a whole name. Others keep the suffix.
        self.outer_names, self.layer_names = dict(_OUTER_NAMES), dict(_LAYER_NAMES)
        self.layer_prefix = "model.layers"
        self.layers = self._count_layers()

    def take(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self._unread.pop(name, default)
        if value is _REQUIRED:
            raise ValueError(f"its metadata lacks {self.architecture}.{name}")
        return value

    def count(self, name: str, default: Any = _REQUIRED) -> int:
        """A positive number that is the same in every layer."""
        value = self.take(name, default)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if not isinstance(value, int) or value < 1:
            self.refuse(name, value)
        return value

    def give(self, name: str, value: Any) -> None:
        self._unread[name] = value

    def ignore(self, *names: str) -> None:
        for name in names:
            self._unread.pop(name, None)

    def expect(self, name: str, implemented: Any) -> None:
        if (value := self.take(name, implemented)) != implemented:
            self.refuse(name, value)

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise UnsupportedError(f"it does not implement the GGUF setting {self.architecture}.{name}={value!r:.80}")

    def of_kind(self, kind: str, suffixes: str = "weight|bias") -> dict[str, GgufTensor]:
        """`kind` is a pattern."""
        pattern = re.compile(rf"(blk\.\d+\.)?({kind})(\.({suffixes}))?")
        return {name: tensor for name, tensor in self.tensors.items() if pattern.fullmatch(name)}

    def has_bias(self, kind: str) -> bool:
        return bool(self.of_kind(kind, "bias"))

    def shape(self, kind: str) -> tuple[int, ...]:
        """Of the first such weight."""
        for tensor in self.of_kind(kind, "weight").values():
            return tensor.stored_shape
        raise ValueError(f"its tensors lack {kind}.weight")

    def take_numbers(self, kind: str) -> list[float] | None:
        """Of a tensor that transformers has in its config."""
        tensor = self.tensors.pop(f"{kind}.weight", None)
        return None if tensor is None else tensor.values().tolist()

    def change(self, kind: str, **fields: Any) -> None:
        for name, tensor in self.of_kind(kind).items():
            for field, size in (("rows", tensor.stored_shape[0]), ("columns", tensor.stored_shape[-1])):
                if field in fields and len(fields[field]) != size:
                    raise ValueError(f"{name} has {size} {field}, where its metadata makes {len(fields[field])}")
            self.tensors[name] = replace(tensor, **fields)

    def reshape(self, kind: str, shape: Callable[[tuple[int, ...]], tuple[int, ...]]) -> None:
        """For a small tensor whose dimensions the converter has changed."""
        for name, tensor in self.of_kind(kind, "weight").items():
            self.tensors[name] = replace(tensor, stored_shape=shape(tensor.stored_shape))

    def unfuse(self, kind: str, parts: Mapping[str, int], layers: Container[int] | None = None) -> None:
        """`parts` has each one's kind and number of rows."""
        for name, tensor in self.of_kind(kind).items():
            if layers is not None and int(name.split(".")[1]) not in layers:
                continue
            del self.tensors[name]
            for part, rows in zip(parts, tensor.split(*parts.values()), strict=True):
                self.tensors[name.replace(kind, part)] = rows

    def finish(self) -> dict[str, GgufTensor]:
        """The tensors by transformers' names, with each expert's apart."""
        for name, value in self._unread.items():
            if value:
                self.refuse(name, value)
        return {own: part for name, tensor in self.tensors.items() for own, part in self._renamed(name, tensor)}

    def _renamed(self, name: str, tensor: GgufTensor) -> Sequence[tuple[str, GgufTensor]]:
        layer, kind, suffix = match.groups("") if (match := _NAME.fullmatch(name)) else ("", name, "")
        names, prefix = (self.layer_names, f"{self.layer_prefix}.{layer}.") if layer else (self.outer_names, "")
        if kind == "ffn_gate_up_exps" and "ffn_gate_exps" in names:
            gate, up = (f"{prefix}{names[each]}{suffix}" for each in ("ffn_gate_exps", "ffn_up_exps"))
            halves = [each.split(*[tensor.stored_shape[1] // 2] * 2) for each in tensor.unstacked()]
            return [
                (own.format(at), pair[half]) for at, pair in enumerate(halves) for half, own in enumerate((gate, up))
            ]
        if kind + suffix not in names and kind not in names:
            raise UnsupportedError(f"it has no use for the GGUF file's tensor {name}")
        own = prefix + (names.get(kind + suffix) or names[kind] + suffix)
        if "{}" not in own:
            return [(own, tensor)]
        return [(own.format(at), each) for at, each in enumerate(tensor.unstacked())]

    def _count_layers(self) -> int:
        """Drops those for multi-token prediction, which come last."""
        blocks = self.count("block_count")
        numbers = {name: int(name.split(".")[1]) for name in self.tensors if re.match(r"blk\.\d+\.", name)}
        layers: int = blocks - self.take("nextn_predict_layers", 0)
        found = set(numbers.values())
        if sum(number < layers for number in found) != layers or max(found) >= blocks:
            raise ValueError(f"its metadata has {blocks} layers, and its tensors are of {len(found)}")
        for name, number in numbers.items():
            if number >= layers:
                del self.tensors[name]
        return layers


def regrouped(outer: int, inner: int, size: int = 1) -> torch.Tensor:
    """Where each item lies once [outer, inner, size] has been stored as [inner, outer, size]."""
    return torch.arange(outer * inner * size).view(inner, outer, size).transpose(0, 1).flatten()
