"""Everything that tells one decoder from another."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Literal

from framework_native.kernels.interface import Activation, Rope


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
    mlp_norm: str
    mlp_in: tuple[str, ...]  # the gate and up, or up alone
    mlp_out: str
    transposed: bool = False  # the layers' matrices are [inputs, outputs]
    buffers: tuple[str, ...] = ()  # endings of saved tensors that are not weights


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
