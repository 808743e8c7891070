"""Progress on stderr, for the parts of a load that compile kernels."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from tqdm import tqdm

Item = TypeVar("Item")

_QUIET_SECONDS = 2  # a load that finds its kernels on disk shows nothing


def progress(items: Sequence[Item], label: str) -> Iterable[Item]:
    is_later_rank = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
    return tqdm(items, label, delay=_QUIET_SECONDS, disable=is_later_rank, dynamic_ncols=True)
