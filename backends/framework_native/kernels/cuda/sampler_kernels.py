"""The sampler's kernels: one program for each draw, and no sorting. `framework.sampling` says what they must give.

A barrier stands wherever a program's threads go on to read what others of them wrote.
"""

import numpy as np
import triton
import triton.language as tl

_INTEGERS = "row key_low key_high top_k prompt_length mode top bias biases banned bans history history_length cuts"
_FLOATS = "temperature top_p min_p repetition presence frequency"
RECORD = np.dtype([(name, np.uint32) for name in _INTEGERS.split()] + [(name, np.float32) for name in _FLOATS.split()])

ROW, KEY_LOW, KEY_HIGH, TOP_K, PROMPT_LENGTH, MODE, TOP = map(tl.constexpr, range(7))
BIAS, BIASES, BANNED, BANS, HISTORY, HISTORY_LENGTH, CUTS = map(tl.constexpr, range(7, 14))
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, FIELDS = map(tl.constexpr, range(14, 21))
RAW, PROCESSED = tl.constexpr(1), tl.constexpr(3)

INFINITY = tl.constexpr(float("inf"))
LOWEST_LOGPROB = tl.constexpr(-9999.0)
LANES = tl.constexpr(256)  # up to this many best tokens are found through a shortlist

_VARYING = ["first_draw", "result_width", "first_row"]


@triton.jit(do_not_specialize=["count", "result_width"])
def fill_placeholders(
    ids: tl.tensor, count: tl.tensor, drawn: tl.tensor, result_width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(ids + places, mask=places < count, other=0)
    tokens = tl.load(drawn + (-1 - own) * result_width, mask=own < 0, other=0)
    tl.store(ids + places, tl.maximum(tokens, 0), mask=own < 0)  # a failed draw's request is dropped a step later


@triton.jit(do_not_specialize=_VARYING)
def adjust(
    buffer: tl.tensor,
    first_draw: tl.tensor,
    scores: tl.tensor,
    counts: tl.tensor,
    results: tl.tensor,
    result_width: tl.tensor,
    logits: tl.tensor,
    first_row: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the bias, the bans and the penalties. The draw's token becomes -1 if its logits are broken, else 0."""
    draw, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    record = buffer + (first_draw + draw) * FIELDS
    scores, counts = scores + draw * VOCAB, counts + draw * VOCAB
    logits += (tl.load(record + ROW) - first_row) * VOCAB
    length = tl.load(record + HISTORY_LENGTH)

    broken = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + lanes
        logit = tl.load(logits + ids, mask=ids < VOCAB, other=0.0)
        broken = tl.where(logit < INFINITY, broken, 1)
        tl.store(scores + ids, logit, mask=ids < VOCAB)
        tl.store(counts + ids, 0, mask=(ids < VOCAB) & (length > 0))
    tl.store(results + (first_draw + draw) * result_width, -tl.max(broken))
    tl.debug_barrier()

    bias, biases = buffer + tl.load(record + BIAS), tl.load(record + BIASES)
    for first in range(0, biases, BLOCK):
        inside = first + lanes < biases
        ids = tl.load(bias + first + lanes, mask=inside, other=0)
        amounts = tl.load(bias + biases + first + lanes, mask=inside, other=0).to(tl.float32, bitcast=True)
        tl.store(scores + ids, tl.load(logits + ids, mask=inside, other=0.0) + amounts, mask=inside)
    # The lowest bit says that a token is in the prompt, and the others count it in the output.
    history, prompt_length = buffer + tl.load(record + HISTORY), tl.load(record + PROMPT_LENGTH)
    for first in range(0, length, BLOCK):
        places = first + lanes
        ids = tl.load(history + places, mask=places < length, other=0)
        tl.atomic_or(counts + ids, 1, mask=(places < length) & (places < prompt_length), sem="relaxed")
        tl.atomic_add(counts + ids, 2, mask=(places < length) & (places >= prompt_length), sem="relaxed")
    tl.debug_barrier()

    if length > 0:
        repetition = _float(record + REPETITION)
        for first in range(0, VOCAB, BLOCK):
            ids = first + lanes
            seen = tl.load(counts + ids, mask=ids < VOCAB, other=0, cache_modifier=".cg")  # atomics bypass L1
            score = tl.load(scores + ids, mask=ids < VOCAB, other=0.0)
            score = tl.where(score > 0, score / repetition, score * repetition)
            penalty = (seen // 2).to(tl.float32) * _float(record + FREQUENCY) + _float(record + PRESENCE)
            tl.debug_barrier()  # with a small vocabulary, several threads hold the same token
            tl.store(scores + ids, tl.where(seen > 1, score - penalty, score), mask=seen > 0)
    tl.debug_barrier()

    banned, bans = buffer + tl.load(record + BANNED), tl.load(record + BANS)
    for first in range(0, bans, BLOCK):
        inside = first + lanes < bans
        tl.store(scores + tl.load(banned + first + lanes, mask=inside, other=0), -INFINITY, mask=inside)


@triton.jit(do_not_specialize=_VARYING[:2])
def choose(
    buffer: tl.tensor,
    first_draw: tl.tensor,
    scores: tl.tensor,
    shortlist: tl.tensor,
    results: tl.tensor,
    result_width: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Draws the token, and leaves the result without logprobs."""
    draw, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    record, result = buffer + (first_draw + draw) * FIELDS, results + (first_draw + draw) * result_width
    scores, shortlist = scores + draw * VOCAB, shortlist + draw * VOCAB
    temperature = _float(record + TEMPERATURE)
    best, token, bound = _survey(scores, VOCAB, BLOCK)

    if (tl.load(result) < 0) | (tl.abs(best) == INFINITY):
        token = -1
    elif temperature > 0:
        top_k, top_p = tl.load(record + TOP_K), _float(record + TOP_P)
        has_top_k = (top_k > 0) & (top_k < VOCAB)
        # Tokens stay if their score is at least `floor` and their weight at least `lightest`.
        floor, lightest, total = tl.full([], -INFINITY, tl.float32), _float(record + MIN_P), tl.zeros([], tl.float32)
        listed, count = has_top_k | (top_p < 1), tl.full([], VOCAB, tl.int32)
        if has_top_k:
            count = _shortlist(scores, shortlist, tl.where(top_k <= LANES, bound, floor), VOCAB, BLOCK)
            floor = _kth_best(scores, shortlist, count, top_k, BLOCK)
        if top_p < 1:
            total = _mass(scores, shortlist, has_top_k, count, best, temperature, floor, 0.0, BLOCK)
            if not has_top_k:  # lighter tokens cannot add up to what the nucleus leaves out
                edge = best + temperature * tl.log((1 - top_p) * total / VOCAB / 2)
                count = _shortlist(scores, shortlist, edge - tl.abs(edge) * 1e-6, VOCAB, BLOCK)
            cut = tl.zeros([], tl.int32)
            for bit in range(29, -1, -1):  # the heaviest cut that leaves enough; weights are ordered as their bits
                weight = (cut | (1 << bit)).to(tl.float32, bitcast=True)
                left = _mass(scores, shortlist, listed, count, best, temperature, floor, weight, BLOCK)
                cut = tl.where((left >= top_p * total) & (left > 0), cut | (1 << bit), cut)
            lightest = tl.maximum(lightest, cut.to(tl.float32, bitcast=True))

        key = _unsigned(record + KEY_HIGH) << 32 | _unsigned(record + KEY_LOW)
        speeds, racers = tl.full([BLOCK], -1.0, tl.float32), tl.zeros([BLOCK], tl.int32)
        for first in range(0, count, BLOCK):
            ids, score = _candidates(scores, shortlist, listed, first + lanes, count)
            weights = _weights(score, best, temperature, floor, lightest)
            speed = tl.where(weights > 0, weights / _exponential_noise(key, ids), -1.0)
            speeds, racers = tl.maximum(speeds, speed), tl.where(speed > speeds, ids, racers)
        token = tl.min(tl.where(speeds == tl.max(speeds), racers, VOCAB))

        if tl.load(record + CUTS) != 0:
            for first in range(0, VOCAB, BLOCK):
                ids = first + lanes
                score = tl.load(scores + ids, mask=ids < VOCAB, other=-INFINITY)
                is_cut = _weights(score, best, temperature, floor, lightest) == 0
                tl.store(scores + ids, -INFINITY, mask=(ids < VOCAB) & is_cut)
    tl.debug_barrier()
    tl.store(result, token)
    tl.store(result + 1, 0)
    tl.store(result + 2, -1, mask=result_width > 2)


@triton.jit(do_not_specialize=_VARYING)
def report(
    buffer: tl.tensor,
    first_draw: tl.tensor,
    scores: tl.tensor,
    shortlist: tl.tensor,
    results: tl.tensor,
    result_width: tl.tensor,
    logits: tl.tensor,
    first_row: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds the token's logprob and the top candidates, which end early with an id of -1 if there are too few."""
    draw, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    record, result = buffer + (first_draw + draw) * FIELDS, results + (first_draw + draw) * result_width
    mode, token, shortlist = tl.load(record + MODE), tl.load(result), shortlist + draw * VOCAB
    if (mode == 0) | (token < 0):
        return
    source = logits + (tl.load(record + ROW) - first_row) * VOCAB
    if mode == PROCESSED:
        source = scores + draw * VOCAB
    temperature = _float(record + TEMPERATURE)
    divisor = tl.where((mode == RAW) | (temperature == 0), 1.0, temperature)
    best, _, bound = _survey(source, VOCAB, BLOCK)
    log_total = tl.log(_mass(source, shortlist, mode < 0, VOCAB, best, divisor, -INFINITY, 0.0, BLOCK))
    tl.store(result + 1, _logprob_bits(tl.load(source + token), best, divisor, log_total))

    top = tl.load(record + TOP)
    if top > 0:
        count = _shortlist(source, shortlist, tl.where(top <= LANES, bound, -INFINITY), VOCAB, BLOCK)
        last_score, last_id = tl.full([], INFINITY, tl.float32), tl.full([], -1, tl.int32)
        for place in range(1, top + 1):  # the best that comes after the last; the lower id wins a tie
            highest, holders = tl.full([BLOCK], -INFINITY, tl.float32), tl.zeros([BLOCK], tl.int32)
            for first in range(0, count, BLOCK):
                ids, score = _candidates(source, shortlist, top > 0, first + lanes, count)
                score = tl.where((score < last_score) | ((score == last_score) & (ids > last_id)), score, -INFINITY)
                highest, holders = tl.maximum(highest, score), tl.where(score > highest, ids, holders)
            last_score = tl.max(highest)
            last_id = tl.min(tl.where(highest == last_score, holders, VOCAB))
            tl.store(result + 2 * place, tl.where(last_score > -INFINITY, last_id, -1))
            tl.store(result + 2 * place + 1, _logprob_bits(last_score, best, divisor, log_total))
        tl.store(result + 2 * top + 2, -1, mask=2 * top + 2 < result_width)


@triton.jit
def _float(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def _unsigned(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit
def _survey(scores: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best score (infinite if any is NaN), the first id that has it, and a score that LANES tokens reach."""
    highest, holders = tl.full([BLOCK], -INFINITY, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        score = tl.load(scores + ids, mask=ids < VOCAB, other=-INFINITY)
        score = tl.where(score == score, score, INFINITY)
        highest, holders = tl.maximum(highest, score), tl.where(score > highest, ids, holders)
    best = tl.max(highest)
    bound = tl.min(tl.max(tl.reshape(highest, [BLOCK // LANES, LANES]), axis=0))
    return best, tl.min(tl.where(highest == best, holders, VOCAB)), bound


@triton.jit
def _shortlist(
    scores: tl.tensor, shortlist: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Lists the ids whose scores reach `floor`, in order, and returns how many there are."""
    count = tl.zeros([], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        score = tl.load(scores + ids, mask=ids < VOCAB, other=-INFINITY)
        kept = ((score >= floor) & (score > -INFINITY)).to(tl.int32)
        tl.store(shortlist + count + tl.cumsum(kept) - 1, ids, mask=kept > 0)
        count += tl.sum(kept)
    tl.debug_barrier()
    return count


@triton.jit
def _candidates(
    scores: tl.tensor, shortlist: tl.tensor, listed: tl.tensor, places: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Ids and scores, from the shortlist if `listed` and otherwise from the whole vocabulary."""
    ids = tl.where(listed, tl.load(shortlist + places, mask=listed & (places < count), other=0), places)
    return ids, tl.load(scores + ids, mask=places < count, other=-INFINITY)


@triton.jit
def _kth_best(
    scores: tl.tensor, shortlist: tl.tensor, count: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Settles one bit at a time of a number that is ordered as the floats are. Minus infinity if there are too few."""
    ordered, found = tl.zeros([], tl.int64), tl.full([], -INFINITY, tl.float32)
    for bit in range(31, -1, -1):
        trial = ordered | (tl.full([], 1, tl.int64) << bit)
        floor = tl.where(trial >= 2**31, trial - 2**31, 2**32 - 1 - trial).to(tl.int32).to(tl.float32, bitcast=True)
        reaching = tl.zeros([BLOCK], tl.int32)
        for first in range(0, count, BLOCK):
            _, score = _candidates(scores, shortlist, count > 0, first + tl.arange(0, BLOCK), count)
            reaching += (score >= floor).to(tl.int32)
        enough = tl.sum(reaching) >= k
        ordered, found = tl.where(enough, trial, ordered), tl.where(enough, floor, found)
    return found


@triton.jit
def _weights(
    score: tl.tensor, best: tl.tensor, temperature: tl.tensor, floor: tl.tensor, lightest: tl.tensor
) -> tl.tensor:
    weights = tl.exp((score - best) / temperature)
    return tl.where((score >= floor) & (weights >= lightest), weights, 0.0)


@triton.jit
def _mass(
    scores: tl.tensor,
    shortlist: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    lightest: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        _, score = _candidates(scores, shortlist, listed, first + tl.arange(0, BLOCK), count)
        sums += _weights(score, best, temperature, floor, lightest)
    return tl.sum(sums)


@triton.jit
def _exponential_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """-log(1 - u) for each id's entry u in the SplitMix64 stream. In float32, since many GPUs are slow at float64."""
    bits = (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = (((bits ^ (bits >> 31)) >> 12).to(tl.float32) + 0.5) * 2.0**-52
    # The winners have the smallest u, which 1 - u rounds away. The second factor puts back what was lost.
    rest = 1 - uniform
    return tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1)))


@triton.jit
def _logprob_bits(score: tl.tensor, best: tl.tensor, divisor: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    logprob = (score - best) / divisor - log_total
    return tl.where(logprob == -INFINITY, LOWEST_LOGPROB, logprob).to(tl.int32, bitcast=True)
