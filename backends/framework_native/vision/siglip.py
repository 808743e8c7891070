"""SigLIP's layers on the compiled CPU kernels, in bfloat16. SmolVLM, Idefics3 and Gemma 3 have them."""

import weakref
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from framework_native.kernels import _cpu
from framework_native.kernels.cpu_quantised import bits_of
from framework_native.kernels.operations import Attention
from framework_native.kernels.recorder import Recorder, Value
from framework_native.scheduling.cache_layout import CachePlace
from framework_native.scheduling.plan import Chunk, Embedded

_ENCODERS = ("SiglipEncoder", "Idefics3Encoder", "SmolVLMEncoder")
_BLOCK_SIZE = 16


def compile_encoders(model: torch.nn.Module, kernels: str, threads: int) -> None:
    """Makes the model's SigLIP encoders run a packed copy of the weights that they have now."""
    for encoder in model.modules():
        config: Any = getattr(encoder, "config", None)
        if type(encoder).__name__ in _ENCODERS and config.hidden_act == "gelu_pytorch_tanh":
            vars(encoder).pop("forward", None)  # frees the last copy first
            encoder.forward = _CompiledEncoder(encoder, _cpu.Runtime(kernels, threads, True, False))


class _CompiledEncoder:
    def __init__(self, encoder: Any, runtime: _cpu.Runtime) -> None:
        config = encoder.config
        self._in_torch = weakref.WeakMethod(encoder.forward)  # a cycle would keep the threads after a close
        self._runtime = runtime
        self._patches = (config.image_size // config.patch_size) ** 2
        self._blocks = range(-(-self._patches // _BLOCK_SIZE))

        # A tile goes through whole, so each layer may overwrite the keys and values of the last.
        heads, head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        memory = _cpu.CacheMemory(len(self._blocks), 2 * _BLOCK_SIZE * config.hidden_size * torch.bfloat16.itemsize)
        calls = Recorder(runtime, [_cpu.KvCache(runtime, memory, 0, 1, _BLOCK_SIZE, heads, head_dim, 0)])
        attention = Attention(cache=CachePlace(0, 0), query_heads=heads, scale=head_dim**-0.5, bidirectional=True)

        stream = first = Value(config.hidden_size)
        for layer in encoder.layers:
            own, mlp = layer.self_attn, layer.mlp
            qkv = calls.linear(
                stream, self._matrix(own.q_proj, own.k_proj, own.v_proj), norm=self._norm(layer.layer_norm1)
            )
            attended = calls.attend(calls.write_kv(qkv, None, attention), attention)
            stream = calls.linear(attended, self._matrix(own.out_proj), residual=stream)
            inner = calls.linear(
                stream, self._matrix(mlp.fc1), norm=self._norm(layer.layer_norm2), activation="gelu_tanh"
            )
            stream = calls.linear(inner, self._matrix(mlp.fc2), residual=stream)
        given = runtime.rows(self._patches, config.hidden_size, False)
        self._program, result = calls.build(stream, self._patches, {first: given})
        self._input, self._output = given.array(), result.array()

    def __call__(
        self, inputs_embeds: torch.Tensor, attention_mask: torch.Tensor | None = None, **options: Any
    ) -> BaseModelOutput:
        count = inputs_embeds.shape[1]
        if attention_mask is not None or count > self._patches:  # from a processor that pads, or does not resize
            return self._in_torch()(inputs_embeds, attention_mask, **options)  # type: ignore[misc]
        tiles = inputs_embeds.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for tile in tiles.numpy():
            self._input[:count] = tile
            self._program.run([Chunk(0, [0] * count, [self._blocks], [Embedded(0, tile)])], [], {})
            tile[:] = self._output[:count]
        return BaseModelOutput(last_hidden_state=tiles.to(inputs_embeds.dtype))

    def _matrix(self, *linears: torch.nn.Linear) -> _cpu.Matrix:
        weights = [bits_of(each.weight.detach()) for each in linears]
        bias = torch.cat([each.bias for each in linears]).tolist()
        return self._runtime.matrix(weights, _cpu.Storage.bfloat16, False, bias, False)

    def _norm(self, norm: torch.nn.LayerNorm) -> _cpu.Norm:
        return self._runtime.norm(norm.weight.tolist(), norm.bias.tolist(), norm.eps, True)
