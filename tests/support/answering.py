"""An engine whose answer is a function of the request, for tests of controllers."""

from scripted import ScriptedEngine
from tiny import EOS

from framework import InferError
from framework.backend import Token
from framework_scaffolding.seeds import derive_seed

SEEDED = {"seed": 7}


class AnsweringEngine(ScriptedEngine):
    """`reply(request)` gives text, a list of (text, logprob), an error to fail with, or None to leave it running."""

    def __init__(self, reply, **options):
        super().__init__(**options)
        self.reply = reply

    def start(self, generations):
        self.generations += generations
        for generation in generations:
            self.answer(generation, self.reply(generation.request))

    def answer(self, generation, reply, ends=True):
        if isinstance(reply, InferError):
            generation.fail(reply)
        elif reply is not None:
            for text, logprob in [(reply, -1.0)] if isinstance(reply, str) else reply:
                for token_id in self.tokenize(text):
                    generation.emit(0, Token(token_id, logprob))
            if ends:
                generation.emit(0, Token(EOS, -1.0 if isinstance(reply, str) else logprob))


def sample_number(request):
    return next(index for index in range(64) if derive_seed(SEEDED["seed"], (0, index)) == request.config.seed)


def by_sample(*replies):
    """Under the config SEEDED, sample i gets reply i."""
    return AnsweringEngine(lambda request: replies[sample_number(request)])
