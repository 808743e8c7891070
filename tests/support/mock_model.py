"""The tiny model behind the mock servers. Each server samples from it in its own way, with none of our sampling."""

import functools
import json
import threading

import llguidance.hf
import numpy as np
import tiny
import torch

TOKENIZER = tiny.byte_tokenizer()
_LOCK = threading.Lock()


@functools.cache
def _model():
    return tiny.random_model()


@functools.lru_cache(maxsize=8192)
def _logits(token_ids):
    with _LOCK, torch.no_grad():
        return _model()(torch.tensor([token_ids]), use_cache=False).logits[0, -1].double().numpy()


def logits_after(token_ids):
    return _logits(tuple(token_ids)).copy()


@functools.cache
def _grammar_tokens():
    return llguidance.hf.from_tokenizer(TOKENIZER)


class Grammar:
    def __init__(self, kind, text):
        if kind == "json_schema":  # spaced otherwise than the native engine does it
            text = json.dumps({**json.loads(text), "x-guidance": {"whitespace_flexible": False}})
        self._matcher = llguidance.LLMatcher(_grammar_tokens(), llguidance.grammar_from(kind, text))

    def mask(self, scores, output):
        """To be called once for each token."""
        self._matcher.consume_tokens(output[-1:])
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        scores[allowed == 0] = -1e30


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores)


def penalise_repeats(scores, token_ids, penalty):
    seen = sorted(set(token_ids))
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)


def penalise_counts(scores, output, presence, frequency):
    counts = np.bincount(output, minlength=len(scores))
    scores -= counts * frequency + (counts > 0) * presence


def outside_top_k(scores, count):
    return np.argsort(np.argsort(-scores)) >= count


def outside_top_p(scores, mass):
    order = np.argsort(-scores)
    probabilities = np.exp(log_softmax(scores))[order]
    return (probabilities.cumsum() - probabilities > mass)[np.argsort(order)]


def draw(scores, random):
    return int(random.choice(len(scores), p=np.exp(log_softmax(scores))))


def best(logprobs, count):
    """Pairs of id and logprob."""
    return [(int(token_id), float(logprobs[token_id])) for token_id in np.argsort(-logprobs)[:count]]
