"""Everything that tells one decoder from another."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Literal

from framework_native.kernels.operations import Activation, Rope

# What DistributedDataParallel, torch.compile and activation checkpointing put into names.
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Where a checkpoint keeps each module. Those of a layer come after `layer`."""

    prefix: str  # some checkpoints leave it out
    embedding: str
    positions: str | None = None
    final_norm: str
    head: str = "lm_head"
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]  # three modules, or one that holds all three
    query_norm: str | None = None
    key_norm: str | None = None
    attention_out: str
    attention_out_norm: str | None = None  # of its result, before that joins the residual stream
    mlp_norm: str
    mlp_in: tuple[str, ...]  # the gate and up, or up alone, or one that holds both
    fused_gate: bool = False  # `mlp_in` is the last of those
    mlp_out: str
    mlp_out_norm: str | None = None
    router: str = "mlp.gate"
    experts: str = "mlp.experts"  # each, after its number, has a gate_proj, an up_proj and a down_proj
    transposed: bool = False  # the layers' matrices are [inputs, outputs]
    buffers: tuple[str, ...] = ()  # endings of saved tensors that are not weights
    renames: tuple[tuple[str, str], ...] = ()  # patterns of other layouts' names, and what replaces them
    vision: str | None = None  # the pattern that starts the names of a vision tower and its connector

    def own_name(self, key: str) -> str | None:
        """What the decoder calls a checkpoint's or state dict's tensor; None where it belongs to the vision side."""
        name = _WRAPPERS.sub("", key)
        if self.vision and re.match(self.vision, name):
            return None
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name.removeprefix(self.prefix)


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # for each token
    size: int  # of each one's MLP
    normalised: bool  # the chosen ones' weights add up to 1
    layers: Set[int]  # the others have a plain MLP


@dataclass(frozen=True, kw_only=True)
class Architecture:
    names: TensorNames
    vocab_size: int
    context: int
    layers: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    activation: Activation
    norm_epsilon: float
    layer_norm: bool  # centred and with a bias, rather than RMSNorm
    biases: Set[Literal["qkv", "attention_out", "mlp"]]
    tied_head: bool
    rope: Rope | None
    windows: Sequence[int | None]  # for each layer
    attention_scales: Sequence[float]  # for each layer
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    window_rope: Rope | None = None  # for the layers with a window, where they have one of their own
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # added to the norms' saved weights
    experts: Experts | None = None
    takes_images: bool = False  # its vision side gives vectors that stand in for tokens, and attention stays causal

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """The linear modules of a layer's attention and plain MLP, with the outputs and inputs of each."""
        names, hidden = self.names, self.hidden_size
        queries, keys = self.query_heads * self.head_dim, self.kv_heads * self.head_dim
        qkv = (queries, keys, keys) if len(names.qkv) == 3 else (queries + 2 * keys,)
        shapes = {module: (outputs, hidden) for module, outputs in zip(names.qkv, qkv, strict=True)}
        shapes[names.attention_out] = hidden, queries
        if self.experts is None or layer not in self.experts.layers:
            shapes |= dict.fromkeys(names.mlp_in, (self.mlp_size * (1 + names.fused_gate), hidden))
            shapes[names.mlp_out] = hidden, self.mlp_size
        return {names.layer.format(layer) + module: shape for module, shape in shapes.items()}
