"""Responses and rollouts as the padded tensors that a trainer takes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from framework.contract.errors import InvalidRequestError
from framework.contract.requests import require_list
from framework.contract.responses import ChatCompletionResponse
from framework.runtime.rollouts import Rollout

if TYPE_CHECKING:
    from torch import Tensor


class PaddedBatch(NamedTuple):
    """[rows, length], aligned with `input_ids`. The last three are None unless every written token has the value."""

    input_ids: "Tensor"
    attention_mask: "Tensor"
    completion_mask: "Tensor"  # 1 where the model wrote the token
    logprobs: "Tensor | None"  # float32; 0 elsewhere
    weight_versions: "Tensor | None"  # -1 elsewhere
    sampling_mask: "Tensor | None"  # [rows, length, the largest set], filled up with -1


class _Row(NamedTuple):
    token_ids: Sequence[int]
    mask: Sequence[int]
    logprobs: Sequence[float | None]
    weight_versions: Sequence[int | None]
    sampling_mask: Sequence[Sequence[int] | None]


def pad_batch(
    samples: Iterable[ChatCompletionResponse | Rollout],
    *,
    pad_token_id: int = 0,
    padding_side: Literal["left", "right"] = "right",
    device: Any = None,
) -> PaddedBatch:
    """A row for each rollout, and for each choice of each response: its prompt, then its output."""
    import torch

    require_list(samples, "responses or rollouts")
    if padding_side not in ("left", "right"):
        raise InvalidRequestError(f"padding_side must be 'left' or 'right', not {padding_side!r:.40}")
    if not (rows := [row for index, sample in enumerate(samples) for row in _rows(index, sample)]):
        raise InvalidRequestError("there is nothing to pad")
    lengths = torch.tensor([len(row.token_ids) for row in rows])
    present = torch.arange(int(lengths.max())) < lengths[:, None]
    present = present.flip(1) if padding_side == "left" else present

    def spread(values: "Tensor", places: "Tensor", fill: float) -> "Tensor":
        whole = values.new_full((*places.shape, *values.shape[1:]), fill)
        whole[places] = values
        return whole

    def of_written(field: str) -> list[Any] | None:
        values = [value for row in rows for value, is_own in zip(getattr(row, field), row.mask, strict=True) if is_own]
        return values if values and None not in values else None

    mask = spread(torch.tensor([each for row in rows for each in row.mask]), present, 0)
    logprobs, versions, sets = map(of_written, ("logprobs", "weight_versions", "sampling_mask"))
    written, pad = mask.bool(), torch.nn.utils.rnn.pad_sequence
    tensors = (
        spread(torch.tensor([each for row in rows for each in row.token_ids]), present, pad_token_id),
        present.long(),
        mask,
        logprobs and spread(torch.tensor(logprobs, dtype=torch.float32), written, 0),
        versions and spread(torch.tensor(versions), written, -1),
        sets and spread(pad([*map(torch.tensor, sets)], batch_first=True, padding_value=-1), written, -1),
    )
    return PaddedBatch._make(each.to(device) if isinstance(each, torch.Tensor) else None for each in tensors)


def _rows(index: int, sample: object) -> list[_Row]:
    if isinstance(sample, Rollout):
        return [_Row(*(getattr(sample, name) for name in _Row._fields))]
    if not isinstance(sample, ChatCompletionResponse):
        raise InvalidRequestError(f"item {index} is neither a response nor a rollout: {sample!r:.80}")
    prompt, rows = sample.prompt_token_ids, []
    version = sample.weight_version if isinstance(sample.weight_version, int) else None
    for choice in sample.choices:
        if prompt is None or (output := choice.token_ids) is None:
            raise InvalidRequestError(f"response {index} has no token ids, since its server tells none")
        before, unknown = [None] * len(prompt), [None] * len(output)
        logprobs = [each.logprob for each in choice.logprobs.content] if choice.logprobs else unknown
        versions: Sequence[int | None] = [version] * len(output)
        rows.append(
            _Row(
                prompt + output,
                [0] * len(prompt) + [1] * len(output),
                [*before, *logprobs],
                [*before, *(choice.weight_versions or versions)],
                [*before, *(choice.sampling_mask or unknown)],
            )
        )
    return rows
