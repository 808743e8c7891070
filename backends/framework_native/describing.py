"""What a family's description is built from."""

from framework_native.models.architecture import Architecture, PerLayer
from framework_native.models.blocks.attention import SelfAttention, SharedKvAttention
from framework_native.models.blocks.ends import Embedding, LmHead
from framework_native.models.blocks.experts import Experts
from framework_native.models.blocks.latent_attention import LatentAttention
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.blocks.recurrent import GatedDeltaNet, Mamba2
from framework_native.models.blocks.short_conv import ShortConv
from framework_native.models.names import TensorNames
from framework_native.models.rope import read_rope
from framework_native.models.rotary import read_activation, read_windows, rotary_decoder
from framework_native.models.settings import Settings

__all__ = [
    "Architecture",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "LatentAttention",
    "LmHead",
    "Mamba2",
    "Mlp",
    "PerLayer",
    "SelfAttention",
    "Settings",
    "SharedKvAttention",
    "ShortConv",
    "TensorNames",
    "read_activation",
    "read_rope",
    "read_windows",
    "rotary_decoder",
]
