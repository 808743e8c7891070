"""Features from inside a vision tower, which join the residual stream after the first layers."""

import sys
from dataclasses import dataclass

from framework_native.models.blocks.block import Block, LoadedBlock
from framework_native.models.loader import Loader


@dataclass(frozen=True, kw_only=True)
class DeepStack(Block):
    """Adds one more level of an image's features to the image's rows."""

    norm: str | None = None
    follows_layer = True

    def most_ranks(self) -> tuple[int, str]:
        return sys.maxsize, "ranks"  # each does all of it

    def load(self, loader: Loader) -> LoadedBlock:
        level = self.layer + 1
        return LoadedBlock(
            lambda forward, hidden: hidden, lambda operations, _, hidden: operations.add_embedded(hidden, level)
        )
