"""A response as a list of tokens, whichever of ids, logprobs and text its backend reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from framework.contract.capabilities import NEUTRAL_VALUES
from framework.contract.responses import ChatCompletionResponse

# A token's id, or its bytes where the backend reports no ids.
TokenKey: TypeAlias = int | bytes

# What to ask for about each token, richest first: OpenAI and vLLM allow 20 candidates, and TGI 5.
LOGPROB_WISHES: tuple[dict[str, Any], ...] = (
    {"logprobs": True, "top_logprobs": 20},
    {"logprobs": True, "top_logprobs": 5},
    {"logprobs": True},
)
# Greedy with no penalty, where even a server that reports processed logprobs reports the model's own.
PLAIN_SAMPLING: dict[str, Any] = {"temperature": 0.0} | {
    name: NEUTRAL_VALUES[name]
    for name in ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
}


@dataclass(frozen=True, slots=True)
class TracedToken:
    key: TokenKey
    logprob: float | None = None
    top: dict[TokenKey, float] = field(default_factory=dict)  # best first

    @property
    def floor(self) -> float:
        """No token outside `top` is likelier than this."""
        return min(self.top.values(), default=0.0)

    def logprob_of(self, key: TokenKey) -> float | None:
        return self.logprob if key == self.key else self.top.get(key)


def bytes_of(entry: Any) -> bytes:
    return bytes(entry.bytes) if entry.bytes else str(entry.token).encode(errors="replace")


def steps_of(response: ChatCompletionResponse, *, by_bytes: bool = False) -> list[TracedToken]:
    """The first choice's tokens. Empty where the backend reports only text."""
    choice = response.choices[0]
    if choice.logprobs is None or not choice.logprobs.content:
        return [] if by_bytes else [TracedToken(token_id) for token_id in choice.token_ids or ()]

    def key(entry: Any) -> TokenKey:
        return bytes_of(entry) if by_bytes or entry.token_id is None else int(entry.token_id)

    steps = []
    for entry in choice.logprobs.content:
        top: dict[TokenKey, float] = {}
        for candidate in sorted(entry.top_logprobs, key=lambda each: -each.logprob):
            top.setdefault(key(candidate), candidate.logprob)
        steps.append(TracedToken(key(entry), entry.logprob, top))
    return steps


def keys_of(steps: Iterable[TracedToken]) -> list[TokenKey]:
    return [step.key for step in steps]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
