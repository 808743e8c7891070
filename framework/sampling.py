"""What the sampling options mean, in plain torch. Faster samplers are tested against this one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from framework.contract import seeds
from framework.contract.errors import EngineError
from framework.contract.requests import LogprobsMode
from framework.pipeline.output.choice import Token
from framework.pipeline.prepare.preparer import PreparedRequest

__all__ = ["Draw", "SamplingRules", "no_token_error", "ruled_out", "sample", "token_ranks"]

_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot hold
_LOWEST_TEMPERATURE = 1e-30  # below this, float32 would divide by zero


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingRules:
    """What stays the same for all of a request's tokens."""

    key: int = 0
    prompt_length: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: Sequence[tuple[int, float]] = ()
    min_tokens: int = 0
    stop_ids: Sequence[int] = ()
    ids_without_token: Sequence[int] = ()
    logprobs_mode: LogprobsMode | None = None  # None: no logprobs
    top_logprobs: int = 0
    hidden_states: bool = False  # whether the runner adds each row's state to its token
    sampling_mask: bool = False  # whether a drawn token has the ids that it was drawn from
    routed_experts: bool = False  # whether the runner adds each row's experts to its token
    # Where a sampler may keep these rules in its own form, from one step to the next.
    packed: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, request: PreparedRequest) -> "SamplingRules":
        config = request.config
        copied = {"top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
        return cls(
            key=seeds.request_key(config.seed or 0, request.embeds_digest or request.prompt_token_ids),
            prompt_length=len(request.prompt_token_ids),
            temperature=max(config.temperature, _LOWEST_TEMPERATURE) if config.temperature else 0.0,
            bias=list(config.logit_bias.items()),
            stop_ids=sorted(request.stop_ids),
            ids_without_token=request.ids_without_token,
            logprobs_mode=config.logprobs_mode if config.logprobs else None,
            hidden_states=config.return_hidden_states,
            sampling_mask=config.return_sampling_mask,
            routed_experts=config.return_routed_experts,
            **config.model_dump(include=copied | {"min_tokens", "top_logprobs"}),
        )

    def draw(self, row: int, choice: int, tokens: Sequence[int]) -> "Draw":
        """The draw for the token that follows `tokens`: the prompt, and the choice's output so far."""
        position = len(tokens) - self.prompt_length
        banned = [*self.ids_without_token, *self.stop_ids] if position < self.min_tokens else self.ids_without_token
        penalised = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        noise_key = seeds.noise_key(self.key, choice, position) if self.temperature else 0
        # It runs for every token, and `Draw(...)` takes twice as long.
        return tuple.__new__(Draw, (self, row, noise_key, banned, tokens if penalised else (), -1, None, None))


class Draw(NamedTuple):
    """One token to choose, from one row of logits."""

    rules: SamplingRules
    row: int
    noise_key: int
    banned: Sequence[int]
    history: Sequence[int]  # empty where no penalty needs it
    given: int = -1  # a token to report instead of choosing one
    allowed: bytes | None = None  # a bit for each token, lowest first; those whose bit is 0 are ruled out
    # Turns the row of logits into the scores that the other rules start from. Raw logprobs do not see it.
    process: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def wants_rank(self) -> bool:
        """As the tokens of a prompt do."""
        return self.given >= 0 and self.rules.logprobs_mode == "raw"


def no_token_error() -> EngineError:
    """What a request fails with when a draw yields no token."""
    return EngineError("the model's logits were NaN or infinite, or the options ruled out every token")


def sample(logits: torch.Tensor, draws: Sequence[Draw]) -> list[Token | None]:
    """A draw yields None where its logits hold NaN or leave no token to choose."""
    logits = logits.to("cpu", torch.float32)
    return [_sample_row(logits[draw.row], draw) for draw in draws]


def _sample_row(logits: torch.Tensor, draw: Draw) -> Token | None:
    rules = draw.rules
    if not logits.max().isfinite():
        return None
    token, scores = draw.given, logits
    if draw.given < 0 or rules.logprobs_mode == "processed":
        scores = _adjust(logits if draw.process is None else draw.process(logits), draw)
        if not scores.max().isfinite():
            return None
        chosen = _choose(scores, draw)
        token = chosen if draw.given < 0 else draw.given
    mask = scores.isfinite().nonzero()[:, 0].tolist() if rules.sampling_mask and draw.given < 0 else ()
    if rules.logprobs_mode is None:
        return Token(token, sampling_mask=mask)

    source = scores if rules.logprobs_mode == "processed" else logits
    divisor = 1.0 if rules.logprobs_mode == "raw" or rules.temperature == 0 else rules.temperature
    logprobs = ((source - source.max()) / divisor).double().log_softmax(0).float().nan_to_num(neginf=_LOWEST_LOGPROB)
    top = _best(source, rules.top_logprobs)
    rank = int(token_ranks(logits[None], _ids([token]))) if draw.wants_rank else None
    candidates = list(zip(top.tolist(), logprobs[top].tolist(), strict=True))
    return Token(token, float(logprobs[token]), candidates, (), rank, mask)


def token_ranks(logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    """For each row of logits, the rank of its token: 1 for the likeliest. The lower id wins a tie."""
    own = logits.gather(1, token_ids[:, None])
    is_earlier = torch.arange(logits.shape[1], device=logits.device) < token_ids[:, None]
    return torch.where(is_earlier, logits >= own, logits > own).sum(1, dtype=torch.int32) + 1


def _choose(scores: torch.Tensor, draw: Draw) -> int:
    """Also sets the scores of the tokens that were cut to minus infinity."""
    if draw.rules.temperature == 0:
        return int(scores.argmax())
    weights = _truncate(scores, draw.rules)
    scores[weights == 0] = -torch.inf
    kept = weights.nonzero()[:, 0]
    # An exponential race picks each token with probability proportional to its weight.
    return int(kept[(weights[kept] / -torch.log1p(-_uniform(draw.noise_key, kept))).argmax()])


def ruled_out(masks: torch.Tensor, size: int) -> torch.Tensor:
    """From the bytes of `Draw.allowed`, in the last dimension: for each token, whether it is ruled out."""
    places = torch.arange(8, dtype=torch.uint8, device=masks.device)
    return (masks[..., None] >> places & 1).flatten(-2)[..., :size] == 0


def _ids(token_ids: Sequence[int]) -> torch.Tensor:
    return torch.tensor(token_ids, dtype=torch.int64)


def _adjust(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    rules, scores = draw.rules, logits.clone()
    if draw.allowed is not None:
        scores[ruled_out(torch.frombuffer(bytearray(draw.allowed), dtype=torch.uint8), len(scores))] = -torch.inf
    if rules.bias:
        ids, biases = zip(*rules.bias, strict=True)
        scores[_ids(ids)] += torch.tensor(biases, dtype=torch.float32)
    scores[_ids(draw.banned)] = -torch.inf
    if draw.history:
        history = _ids(draw.history)
        seen = scores[history]
        scores[history] = torch.where(seen > 0, seen / rules.repetition_penalty, seen * rules.repetition_penalty)
        written, counts = history[rules.prompt_length :].unique(return_counts=True)
        scores[written] -= counts.float() * rules.frequency_penalty + rules.presence_penalty
    return scores


def _truncate(scores: torch.Tensor, rules: SamplingRules) -> torch.Tensor:
    """Each token's weight next to the best one's, or 0 where it is cut. Tokens that tie at a cut all stay."""
    weights = ((scores - scores.max()) / rules.temperature).exp().double()
    if 0 < rules.top_k < len(scores):
        weights[scores < scores.topk(rules.top_k).values[-1]] = 0
    if rules.top_p < 1:
        total = weights.sum()
        # Lighter tokens cannot add up to what the nucleus leaves out, so they need no sorting.
        heaviest = weights[weights >= (1 - rules.top_p) * total / len(weights) / 2].sort(descending=True).values
        inside = int((heaviest.cumsum(0) < rules.top_p * total).sum())
        weights[weights < heaviest[min(inside, len(heaviest) - 1)]] = 0
    weights[weights < rules.min_p] = 0
    return weights


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The ids of the highest finite scores, best first; the lower id wins a tie."""
    if count == 0:
        return _ids([])
    lowest = scores.topk(min(count, len(scores))).values[-1]
    ids = ((scores >= lowest) & (scores > -torch.inf)).nonzero()[:, 0]
    return ids[scores[ids].argsort(descending=True, stable=True)[:count]]


def _uniform(key: int, token_ids: torch.Tensor) -> torch.Tensor:
    """Each token's entry in the SplitMix64 stream that starts at `key`, as a number strictly between 0 and 1."""

    def signed(number: int) -> int:  # torch has no unsigned arithmetic; int64 wraps to the same bits
        return number - (number >> 63 << 64)

    def shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
        return (bits >> count) & ((1 << (64 - count)) - 1)

    bits = (token_ids + 1) * signed(0x9E3779B97F4A7C15) + signed(key)
    bits = (bits ^ shifted(bits, 30)) * signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ shifted(bits, 27)) * signed(0x94D049BB133111EB)
    return (shifted(bits ^ shifted(bits, 31), 12).double() + 0.5) * 2.0**-52
