"""Lets xformers run on CPU tensors, after its own dispatcher has accepted each call on fake CUDA ones."""

import dataclasses
import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes


def _flash_attention(query, key, value, query_starts, key_starts, used, longest_query, longest_key, *rest, **settings):
    """What FlashAttention documents for ragged batches: masks are aligned at the bottom right."""
    dropout, scale, is_causal = rest
    assert (used, dropout, settings["window_right"], settings["block_tables"]) == (None, 0, -1, None)
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert (query_starts.diff().max(), key_starts.diff().max()) == (longest_query, longest_key)
    mixed = []
    for rows, keys in zip(*(itertools.pairwise(each.tolist()) for each in (query_starts, key_starts)), strict=True):
        q, k, v = (
            each.transpose(0, 1).float() for each in (query[slice(*rows)], key[slice(*keys)], value[slice(*keys)])
        )
        k, v = (each.repeat_interleave(len(q) // len(k), dim=0) for each in (k, v))
        distance = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
        hidden = (is_causal & (distance < 0)) | ((settings["window_left"] >= 0) & (distance > settings["window_left"]))
        mixed.append(((q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1))
    return torch.cat(mixed).to(query.dtype), None, None


def install(patch, cuda):
    with pytest.MonkeyPatch.context() as importing:
        importing.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        from xformers.ops import fmha

    require_support, fakes = fmha._ensure_op_supports_or_raise, FakeTensorMode()

    def fake(tensor):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(fakes, meta, torch.device("cuda:0"))

    def require_support_on_cuda(error, name, operator, inputs):
        with _disable_current_modes(), pytest.MonkeyPatch.context() as posing:
            posing.setattr(torch.version, "cuda", "13.0")
            tensors = {name: fake(getattr(inputs, name)) for name in ("query", "key", "value")}
            require_support(error, name, operator, dataclasses.replace(inputs, **tensors))
        cuda.counts[f"accepted {type(inputs.attn_bias).__name__}"] += 1

    patch.setattr(fmha, "_ensure_op_supports_or_raise", require_support_on_cuda)
    patch.setattr(fmha.common, "_built_with_cuda", False)  # as beside a CUDA 13 build of torch
    patch.setattr(fmha.flash.FwOp, "OPERATOR", staticmethod(cuda.recorded(_flash_attention)))
    patch.setattr(torch.cuda, "get_device_capability", cuda.get_device_capability)
