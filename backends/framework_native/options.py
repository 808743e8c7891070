"""The native engine's options."""

from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from framework import UnsupportedError
from framework.backend import LocalOptions, PoolingMode, available_cores


class NativeOptions(LocalOptions):
    operational: ClassVar[tuple[str, ...]] = (
        *("block_size", "num_blocks", "gpu_memory_utilization", "enable_prefix_caching", "speculative"),
        *("threads", "tensor_parallel_size", "enforce_eager", "kernels", "quantization", "batch_invariant"),
    )

    pooling: PoolingMode | None = None  # makes it an embedding model, pooled in this way
    block_size: int | None = Field(default=None, ge=1, le=4096)
    num_blocks: int | None = Field(default=None, ge=1, lt=2**31)
    max_num_seqs: int = Field(default=256, ge=1, le=65_536)
    max_num_batched_tokens: int | None = Field(default=None, ge=1, le=65_536)
    enable_prefix_caching: bool = True
    enable_jump_forward: bool = True
    speculative: str = Field(default="auto", min_length=1)  # auto, ngram, off, or a draft model
    threads: int | None = Field(default=None, ge=1, le=1024)
    kernels: Literal["auto", "reference", "avx2", "avx512", "neon", "xformers", "triton"] = "auto"
    quantization: Literal["int8"] | None = None
    batch_invariant: bool = False
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    enforce_eager: bool = False
    tensor_parallel_size: int = Field(default=1, ge=1, le=64)

    def __init__(self, /, **given: Any) -> None:
        if given.pop("device_map", None) is not None:  # as unsupported, so that `auto` goes on to transformers
            raise UnsupportedError("it takes no device_map; tensor_parallel_size spreads a model over GPUs")
        super().__init__(**given)

    @field_validator("speculative", mode="before")
    @classmethod
    def _path_or_switch_as_text(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return "ngram" if value else "off"
        return value.__fspath__() if hasattr(value, "__fspath__") else value

    def threads_per_rank(self) -> int:
        return self.threads or max(1, available_cores() // self.tensor_parallel_size)
