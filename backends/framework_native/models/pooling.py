"""Turns a family's language model into its embedding model or classifier, which differ only in the head."""

import re
from dataclasses import replace

from framework.backend import Pooler
from framework_native.models.architecture import Architecture
from framework_native.models.blocks.ends import LmHead
from framework_native.models.blocks.pooling_heads import ClassifierHead, PoolingHead


def with_pooling_head(architecture: Architecture, pooler: Pooler | None) -> Architecture:
    if pooler is None:
        return architecture
    head, names = architecture.head, architecture.names
    assert isinstance(head, LmHead)
    unused = "|".join(filter(None, [names.unused, re.escape(f"{head.module}.")]))  # fine-tuning may have left it in
    # Pooling takes no images, so an image-text model runs as its text decoder.
    return replace(architecture, head=_head(pooler, head.norm), names=replace(names, unused=unused), takes_images=False)


def _head(pooler: Pooler, norm: str) -> PoolingHead | ClassifierHead:
    if pooler.task == "embed":
        return PoolingHead(norm=norm)
    head = ClassifierHead(norm=norm, labels=len(pooler.labels), bias=pooler.task == "token_classify")
    if pooler.model_class.endswith("RewardModel"):
        return replace(head, dense="score.0", module="score.2", bias=True)
    return replace(head, module="classifier") if pooler.model_class == "GPT2ForTokenClassification" else head
