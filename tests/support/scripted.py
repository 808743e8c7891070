"""An engine that writes what the test tells it to."""

from tiny import byte_tokenizer

from framework import Capabilities, EngineInfo, EngineStats, InferEngine
from framework.backend import EngineOptions, ModelText, Token


class ScriptedEngine(InferEngine):
    """Writes `script` (text or ids) for every choice. With no script, the test feeds `generations` itself."""

    def __init__(self, script=None, tokenizer=None, capabilities=None, **options):
        tokenizer = tokenizer or byte_tokenizer()
        super().__init__(
            EngineInfo(backend="scripted", version="1", model="script", max_model_len=256),
            capabilities or Capabilities.everything(),
            ModelText(tokenizer=tokenizer, generation_config={}, vocab_size=len(tokenizer), context=256),
            EngineOptions(**options),
        )
        self.script = [*self.tokenize(script), tokenizer.eos_token_id] if isinstance(script, str) else script
        self.generations = []

    def start(self, generations):
        self.generations += generations
        for generation in generations:
            for token_id in self.script or ():
                for choice in range(generation.request.config.n):
                    generation.emit(choice, Token(token_id, -1.0))

    def stats(self):
        return EngineStats(running=sum(not generation.done for generation in self.generations))
