"""LFM2's gated short convolution, whose state is its inputs from the last few tokens."""

from dataclasses import dataclass

from framework_native.kernels.operations import Convolution, Rows
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock, load_projection
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import State


@dataclass(frozen=True, kw_only=True)
class ShortConv(Block):
    """out(c * conv(b * x)), where `into` gives b, c and x. Each channel is convolved alone, so ranks split them."""

    channels: int
    taps: int  # how many tokens a result depends on, its own included; at least 2
    norm: str | None = "operator_norm"
    into: str = "conv.in_proj"
    conv: str = "conv.conv"
    out: str = "conv.out_proj"
    bias: bool = False

    def cache(self, shard: Shard) -> State:
        return State((self.taps - 1) * len(shard.part(self.channels)))

    def linears(self, hidden_size: int) -> list[Linear]:
        """b, c, x, and the output."""
        into = Linear.whole(self.module(self.into), 3 * self.channels, hidden_size, self.bias)
        out = Linear.whole(self.module(self.out), hidden_size, self.channels, self.bias)
        return [*into.split(*[self.channels] * 3), out]

    def most_ranks(self) -> tuple[int, str]:
        return self.channels, "channels in a convolution"

    def load(self, loader: Loader) -> LoadedBlock:
        *first, out = self.linears(loader.model.hidden_size)
        part, module = loader.shard.part(self.channels), self.module(self.conv)
        own = slice(part.start, part.stop)
        norm, into = self.load_norm(loader, self.norm), loader.matrix([each.with_outputs(part) for each in first])
        convolution = Convolution(
            cache=loader.cache_place(),
            weights=loader.vector(f"{module}.weight", (self.channels, 1, self.taps), lambda saved: saved[own, 0].T),
            bias=loader.vector(f"{module}.bias", (self.channels,), lambda saved: saved[own]) if self.bias else None,
        )

        def convolve(forward: ForwardPass, hidden: Rows) -> Rows:
            return forward.operations.short_conv(forward.operations.linear(hidden, into, norm=norm), convolution)

        project = load_projection(loader, out, loader.shard.parts(self.channels))
        return LoadedBlock(convolve, self.load_output(loader, project))
