from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM

from framework import Capabilities, EngineError, EngineInfo, EngineStats, InferEngine, backend, sampling


class PlainEngine(InferEngine):
    def __init__(self, model, **given):
        options = backend.EngineOptions(**given)  # refuses the options that this engine would not honour
        files = backend.Checkpoint(model, backend.LocalOptions())
        self.model = backend.load_pretrained(files, AutoModelForCausalLM, dtype="float32")
        context, size = self.model.config.max_position_embeddings, self.model.config.vocab_size
        info = EngineInfo(backend="plain", version="1.0", model=files.name, dtype="float32", max_model_len=context)
        tokenizer, defaults = files.tokenizer(), files.generation_config()
        text = backend.ModelText(tokenizer=tokenizer, generation_config=defaults, vocab_size=size, context=context)
        super().__init__(info, Capabilities.everything(), text, options)
        self.worker, self.live = ThreadPoolExecutor(1), set()

    def start(self, generations):
        self.live.update(generations)
        for generation in generations:
            self.worker.submit(self.write, generation)

    @torch.no_grad()
    def write(self, generation):
        try:
            rules = sampling.SamplingRules.of(generation.request)
            for choice in range(generation.request.config.n):
                tokens, wanted = list(generation.request.prompt_token_ids), not generation.done
                while wanted:
                    logits = self.model(torch.tensor([tokens]), logits_to_keep=1).logits[0]
                    (token,) = sampling.sample(logits, [rules.draw(0, choice, tokens)])
                    if token is None:
                        raise sampling.no_token_error()
                    tokens.append(token.id)
                    wanted = generation.emit(choice, token)  # false after a stop, the last token or a cancel
        except Exception as cause:
            generation.fail(backend.engine_error("the model failed", cause))
        self.live.discard(generation)

    def stats(self):
        return EngineStats(running=len(self.live))

    def close(self):
        super().close()
        for generation in list(self.live):
            generation.fail(EngineError("the engine is closed"))
        self.worker.shutdown()
        self.model = None
