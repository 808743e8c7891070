"""A fast engine that keeps the contract, with seams at which a test can break it."""

import dataclasses
import functools
import zlib

import torch
from tiny import EOS, VOCAB, byte_tokenizer

from framework import BaseInferEngine, Capabilities, EngineInfo, EngineStats, InferRequest, UnsupportedError
from framework.backend import EngineOptions, ModelText, SteppingEngine
from framework.decoding import Writer
from framework.sampling import SamplingRules, sample

CONTEXT = 512
_tokenizer = functools.cache(byte_tokenizer)


@functools.cache
def _liking():
    texts = [_tokenizer().decode([token_id]) for token_id in range(VOCAB)]
    liking = torch.tensor([4.0 if text.isascii() and text.isprintable() else 1.0 for text in texts])
    liking[: EOS + 2] = -4
    return liking


class ToyModel:
    """A stepper whose logits are noise keyed by the whole context, with a taste for plain text and for repeating."""

    def __init__(self):
        self.rows = []

    def logits(self, tokens, written):
        generator = torch.Generator().manual_seed(zlib.crc32(repr(tokens).encode()))
        logits = _liking() + 1.5 * torch.randn(VOCAB, generator=generator)
        logits[tokens[-8:]] += 1.5
        return logits

    def rules(self, request):
        return SamplingRules.of(request)

    def choose(self, rules, choice, tokens):
        logits = self.logits(tokens, len(tokens) - rules.prompt_length)
        return sample(logits[None], [rules.draw(0, choice, tokens)])[0]

    def add(self, generation):
        request, rules = generation.request, self.rules(generation.request)
        self.rows += [(generation, rules, choice, [*request.prompt_token_ids]) for choice in range(request.config.n)]

    def remove(self, generation):
        self.rows = [row for row in self.rows if row[0] is not generation]

    def schedule(self):
        return list(self.rows) or None

    def run(self, rows):
        return [self.choose(*row[1:]) for row in rows]

    def finish(self, rows, tokens):
        ended = set()
        for row, token in zip(rows, tokens, strict=True):
            row[3].append(token.id)
            if not self.emit(row, token):
                ended.add(id(row))
        self.rows = [row for row in self.rows if id(row) not in ended]

    def emit(self, row, token):
        return row[0].emit(row[2], token)

    def stats(self):
        return EngineStats(running=len(self.rows))

    def flush_cache(self):
        pass


class SteeredModel(ToyModel):
    """Writes through `framework.decoding`, so it also scores and keeps constraints."""

    def add(self, generation):
        writers = (Writer(generation, [choice], jump_forward=False) for choice in range(generation.request.config.n))
        self.rows += [[generation, each, [*generation.request.prompt_token_ids], each.first_wanted] for each in writers]

    def run(self, rows):
        return [self.read(*row[1:]) for row in rows]

    def read(self, writer, tokens, position):
        logits = self.logits(tokens[: position + 1], position + 1 - writer.rules.prompt_length)
        return sample(logits[None], writer.draws(0, tokens, position))[0]

    def finish(self, rows, tokens):
        ended = {id(row) for row, token in zip(rows, tokens, strict=True) if not self.advance(row, token)}
        self.rows = [row for row in self.rows if id(row) not in ended]

    def advance(self, row, token):
        _, writer, tokens, position = row
        row[3] += 1
        if position + 1 < len(tokens):
            return writer.note(position, token)
        if not writer.take(writer.indices[0], token):
            return False
        if not writer.is_steered:
            tokens.append(token.id)
        elif sequel := writer.sequel():
            tokens += sequel.tokens
            row[3] = len(tokens) - sequel.unread
        return not row[0].has_ended(writer.indices[0])


class ToyEngine(SteppingEngine):
    def __init__(self, model=None, capabilities=None, tokenizer=None, dtype="float32", generation=None, **options):
        super().__init__(
            model or ToyModel(),
            EngineInfo(backend="toy", version="1", model="toy", dtype=dtype, max_model_len=CONTEXT),
            capabilities or Capabilities.everything(),
            ModelText(
                tokenizer=tokenizer or _tokenizer(),
                generation_config=generation or {},
                vocab_size=VOCAB,
                context=CONTEXT,
            ),
            EngineOptions(**options),
        )


class SteeredEngine(ToyEngine):
    steered = True

    def __init__(self, model=None, **options):
        super().__init__(model or SteeredModel(), Capabilities.steered(), **options)


def with_rules(change):
    """A model that samples by other rules than the request's: `change(rules)` gives the fields to replace."""

    class Changed(ToyModel):
        def rules(self, request):
            rules = super().rules(request)
            return dataclasses.replace(rules, **change(rules))

    return Changed()


def with_logits(change):
    """A model whose logits are `change(logits, tokens)`."""

    class Changed(ToyModel):
        def logits(self, tokens, written):
            return change(super().logits(tokens, written), tokens)

    return Changed()


class HostedEngine(BaseInferEngine):
    """Like a hosted chat API: messages in, and text out with no ids."""

    def __init__(self, engine, refuses=(), ids_in_logprobs=False):
        self.engine, self.refuses, self.ids_in_logprobs = engine, refuses, ids_in_logprobs

    def infer(self, infer_requests, request_config=None, metrics=None, *, use_tqdm=None):
        configs = request_config if isinstance(request_config, list) else [request_config]
        if any(isinstance(request, InferRequest) and request.messages is None for request in infer_requests):
            raise UnsupportedError("it takes only messages")
        for name in self.refuses:
            if any(getattr(config, name) for config in configs):
                raise UnsupportedError(f"it cannot do {name}")
        results = self.engine.infer(infer_requests, request_config, use_tqdm=False)
        return [self._hide(result) if hasattr(result, "choices") else self._stream(result) for result in results]

    async def infer_async(self, infer_request, request_config=None):
        (result,) = self.infer([infer_request], request_config)

        async def chunks():
            for chunk in result:
                yield chunk

        return result if hasattr(result, "choices") else chunks()

    def close(self):
        self.engine.close()

    def _stream(self, chunks):
        try:
            yield from map(self._hide, chunks)
        finally:
            chunks.close()

    def _hide(self, response):
        for choice in response.choices:
            choice.token_ids = None
            for entry in choice.logprobs.content if choice.logprobs and not self.ids_in_logprobs else ():
                for each in (entry, *entry.top_logprobs):
                    each.token_id = None
        return response.model_copy(update={"prompt_token_ids": None, "config": None})
