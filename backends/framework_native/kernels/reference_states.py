"""The reference's layers that keep a fixed state. `states` is one layer's, as [block, state]."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from framework_native.kernels.operations import Convolution, GroupNorm, Recurrence
from framework_native.scheduling.cache_layout import NO_BLOCK
from framework_native.scheduling.plan import Chunk


def _read(states: Tensor, block: int) -> Tensor:
    return states.new_zeros(states.shape[1]) if block == NO_BLOCK else states[block]


def convolve(rows: Tensor, convolution: Convolution, chunks: Sequence[Chunk], states: Tensor) -> Tensor:
    weights, outputs = convolution.weights.view(-1, rows.shape[1]), []
    for chunk, inputs in zip(chunks, rows.split([len(chunk.tokens) for chunk in chunks]), strict=True):
        read, *written = chunk.tables[convolution.cache.group]
        windows = torch.cat([_read(states, read).view(len(weights) - 1, -1), inputs]).unfold(0, len(weights), 1).mT
        outputs.append((windows * weights).sum(1))
        for block, window in zip(written, windows, strict=True):
            if block != NO_BLOCK:
                states[block] = window[1:].flatten()
    return torch.cat(outputs) if convolution.bias is None else torch.cat(outputs) + convolution.bias


def group_norm(rows: Tensor, norm: GroupNorm) -> Tensor:
    groups = rows.unflatten(1, (-1, norm.size))
    normed = groups * (groups.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    return torch.flatten(normed * norm.weight.view(-1, norm.size), 1)


def recur(rows: Tensor, recurrence: Recurrence, chunks: Sequence[Chunk], states: Tensor) -> Tensor:
    convolution, channels, heads = recurrence.convolution, recurrence.channels, recurrence.heads
    key_width, value_width = recurrence.key_heads * recurrence.key_dim, heads * recurrence.value_dim
    mixed, gates, steps, betas = rows.tensor_split(
        [channels, channels + value_width, channels + value_width + heads], 1
    )
    conv_states, states = states.tensor_split([len(convolution.weights) - channels], 1)
    mixed = functional.silu(convolve(mixed, convolution, chunks, conv_states))

    both = mixed[:, : 2 * key_width].unflatten(1, (2, -1, recurrence.key_dim))
    values = mixed[:, 2 * key_width :].unflatten(1, (heads, 1, -1))
    rates = functional.softplus(steps + recurrence.step_bias)
    decays = (-recurrence.log_decay_rates.exp() * rates).exp()
    if is_delta := recurrence.skip is None:
        both, rates = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt(), betas.sigmoid()
        both[:, 0] *= recurrence.key_dim**-0.5
    queries, keys = both.repeat_interleave(heads // recurrence.key_heads, dim=2)[..., None, :].unbind(1)

    tokens, results = zip(queries, keys, values, decays[..., None, None], rates[..., None, None], strict=True), []
    for chunk in chunks:
        read, *written = chunk.tables[convolution.cache.group]
        state = _read(states, read).view(heads, recurrence.key_dim, -1)
        for block, (query, key, value, decay, rate) in zip(written, tokens, strict=False):
            state = state * decay
            state.addcmul_(key.mT, rate * (value - key @ state if is_delta else value))
            results.append(query @ state)
            if block != NO_BLOCK:
                states[block] = state.flatten()
    result = torch.stack(results)
    if recurrence.skip is not None:
        result += values * recurrence.skip[:, None, None]
    result = result.flatten(1)
    return (result if recurrence.norm is None else group_norm(result, recurrence.norm)) * functional.silu(gates)
