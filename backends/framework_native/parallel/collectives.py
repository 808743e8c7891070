"""What ranks exchange. They use torch's default process group, which exists only in the ranks' own processes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed


def all_gather(rows: Tensor, widths: Sequence[int]) -> Tensor:
    widest = max(widths)  # gloo and NCCL gather equal sizes only
    own = rows if rows.shape[1] == widest else torch.nn.functional.pad(rows, (0, widest - rows.shape[1]))
    parts = rows.new_empty(len(widths), len(rows), widest).unbind()
    distributed.all_gather(list(parts), own.contiguous())
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def all_reduce(rows: Tensor) -> Tensor:
    """May overwrite `rows`."""
    rows = rows.contiguous()
    distributed.all_reduce(rows)
    return rows


def all_reduce_min(number: int, device: torch.device | str = "cpu") -> int:
    tensor = torch.tensor(number, device=device)
    distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
    return int(tensor)


def broadcast(tensor: Tensor) -> None:
    """From the first rank."""
    distributed.broadcast(tensor, src=0)


def look_up(rows_at: Callable[[Tensor], Tensor], size: int, ids: Tensor, first_id: int | None) -> Tensor:
    """Rows of an embedding. With `first_id` the table is a shard, and gives zeros for the ids of other ranks."""
    if first_id is None:
        return rows_at(ids)
    own = (ids - first_id).clamp(0, size - 1)
    return torch.where((own + first_id == ids)[:, None], rows_at(own), 0)
