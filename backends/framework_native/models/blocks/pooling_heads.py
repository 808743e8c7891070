"""The heads of models that do not write. Their `logits` are what is pooled: states, or a score for each label."""

from dataclasses import dataclass

from framework_native.kernels.operations import Operations, Rows
from framework_native.models.blocks.ends import LoadedHead
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader


@dataclass(frozen=True, kw_only=True)
class PoolingHead:
    """An embedding model's: the final norm alone."""

    norm: str

    def load(self, loader: Loader) -> LoadedHead:
        norm = loader.norm(self.norm, loader.model.hidden_size)

        def states(operations: Operations, hidden: Rows) -> Rows:
            return operations.norm(hidden, norm)

        return LoadedHead(states, states)


@dataclass(frozen=True, kw_only=True)
class ClassifierHead:
    """It is small, so every rank holds it whole."""

    norm: str
    labels: int
    module: str = "score"
    bias: bool = False
    dense: str | None = None  # a square layer with ReLU before it, as Qwen's reward models have

    def load(self, loader: Loader) -> LoadedHead:
        width = loader.model.hidden_size
        norm = loader.norm(self.norm, width)
        dense = None if self.dense is None else loader.matrix([Linear.whole(self.dense, width, width, self.bias)])
        score = loader.matrix([Linear.whole(self.module, self.labels, width, self.bias)])

        def logits(operations: Operations, hidden: Rows) -> Rows:
            if dense is None:
                return operations.linear(hidden, score, norm=norm)
            return operations.linear(operations.linear(hidden, dense, norm=norm, activation="relu"), score)

        return LoadedHead(logits, lambda operations, hidden: operations.norm(hidden, norm))
