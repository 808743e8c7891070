"""What all of a model's blocks share."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    context: int
    hidden_size: int  # of the residual stream
    norm_epsilon: float
    layer_norm: bool = False  # centred and with a bias, rather than RMSNorm
    norm_offset: float = 0.0  # added to the norms' saved weights
    embedding_scale: float = 1.0
    takes_images: bool = False  # its vision side gives vectors that stand in for tokens
