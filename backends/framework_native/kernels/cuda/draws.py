"""A step's draws as one buffer of integers. It works a field at a time, since Python has no time for each draw."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.sampling import Draw, SamplingRules
from framework_native.kernels.cuda.gpu import Ints
from framework_native.kernels.cuda.sampler_kernels import RECORD

_MODES = {None: 0, "raw": 1, "tempered": 2, "processed": 3}


class PackedDraws(NamedTuple):
    buffer: Ints  # the draws' records, the biases, and then lists of ids
    first_id: int  # where those lists start
    modes: Ints  # of each draw's logprobs; 0 for none
    top: int  # the most candidates that any reports
    has_history: bool
    has_given: bool
    has_cuts: bool
    is_steered: bool  # whether any has a mask or a logits processor


def pack_draws(draws: Sequence[Draw]) -> PackedDraws:
    rules, rows, noise_keys, banned, histories, given, allowed, processors = zip(*draws, strict=True)
    constant = [each.packed.get("record") or _record(each) for each in rules]
    records = np.frombuffer(bytearray().join(constant), RECORD)
    records["row"] = rows
    records["key_low"], records["key_high"] = np.array(noise_keys, "<u8").view("<u4").reshape(-1, 2).T
    pieces = [records.view(np.int32)]

    def place(lists: Sequence[Any], field: str) -> None:
        """Appends each list once, however many draws share it."""
        distinct = dict(zip(map(id, lists), lists, strict=True))
        starts = np.cumsum([sum(map(len, pieces)), *map(len, distinct.values())]).tolist()
        records[field] = [*map(dict(zip(distinct, starts, strict=False)).__getitem__, map(id, lists))]
        pieces.extend(np.asarray(each, np.int32) for each in distinct.values())

    if records["biases"].any():
        place([each.packed["bias"] for each in rules], "bias")
    pieces.append(
        np.zeros(-sum(map(len, pieces)) % 4, np.int32)
    )  # to 16 bytes, or Triton would compile a second kernel
    first_id = sum(map(len, pieces))
    for lists, field, lengths in ((banned, "banned", "bans"), (histories, "history", "history_length")):
        if any(lists):
            place(lists, field)
            records[lengths] = [*map(len, lists)]

    return PackedDraws(
        buffer=np.concatenate(pieces),
        first_id=first_id,
        modes=records["mode"].astype(np.int32),
        top=int(records["top"].max(initial=0, where=records["mode"] > 0)),
        has_history=any(histories),
        has_given=max(given) >= 0,
        has_cuts=bool(records["cuts"].any()),
        is_steered=allowed.count(None) < len(draws) or processors.count(None) < len(draws),
    )


def _record(rules: SamplingRules) -> bytes:
    """The fields that all of a request's draws share. They are kept with the rules, as is the bias."""
    record = np.zeros((), RECORD)
    record["top_k"], record["prompt_length"] = max(0, rules.top_k), rules.prompt_length
    record["mode"], record["top"], record["biases"] = _MODES[rules.logprobs_mode], rules.top_logprobs, len(rules.bias)
    record["cuts"] = rules.logprobs_mode == "processed" or rules.sampling_mask  # whether scores show what was cut
    record["temperature"], record["top_p"], record["min_p"] = rules.temperature, rules.top_p, rules.min_p
    record["repetition"] = rules.repetition_penalty
    record["presence"], record["frequency"] = rules.presence_penalty, rules.frequency_penalty
    amounts = np.array([amount for _, amount in rules.bias], np.float32).view(np.int32)
    rules.packed["bias"] = np.concatenate([np.array([token for token, _ in rules.bias], np.int32), amounts])
    rules.packed["record"] = data = record.tobytes()
    return data
