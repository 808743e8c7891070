"""A model that writes a given text, checked against the request's grammar, with no weights to run."""

import json

import tokenizers
import transformers

from framework import Capabilities, EngineInfo, EngineStats, InferEngine
from framework.backend import EngineOptions, ModelText, Token, merge_delta
from framework.pipeline.constraints.guide import Guide


def marked_tokenizer(marks=(), **settings):
    """One token a byte, `</s>`, and a special token for each of `marks`."""
    alphabet = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["</s>", *marks])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="</s>", eos_token="</s>", **settings)


class ForbiddenError(Exception):
    """The grammar does not let the model write the text."""


class ForcedEngine(InferEngine):
    steered = True

    def __init__(self, tokenizer, **options):
        text = ModelText(tokenizer=tokenizer, generation_config={}, vocab_size=len(tokenizer), context=1 << 20)
        info = EngineInfo(backend="forced", version="1", model="text", max_model_len=text.context)
        super().__init__(info, Capabilities.steered(), text, EngineOptions(**options))
        self._tokenizer = tokenizer

    def start(self, generations):
        (self._generation,) = generations

    def stats(self):
        return EngineStats()

    def says(self, text, request, **config):
        """The choice, once its stream is seen to join to it. `deltas` and `response` stay for a closer look."""
        handle = self.submit(request, config)
        guidance = self._generation.request.guidance
        guide = guidance and Guide(guidance)
        ids = [*self._tokenizer.encode(text, add_special_tokens=False), self._tokenizer.eos_token_id]
        for at, token in enumerate(ids):
            if guide and guide.mask is not None and not guide.mask[token // 8] >> token % 8 & 1:
                handle.cancel()
                raise ForbiddenError(self._tokenizer.decode(ids[: at + 1]))
            if not self._generation.emit(0, Token(token)):
                break
            if guide:
                guide.advance(token, 0)
        chunks, joined = list(handle), {}
        self.deltas, self.response = [chunk.choices[0].delta for chunk in chunks], handle.result()
        for delta in self.deltas:
            merge_delta(joined, delta.model_dump(exclude_none=True))
        for index, call in enumerate(joined.get("tool_calls", [])):
            assert call.pop("index") == index
        (choice,) = self.response.choices
        assert joined == choice.message.model_dump(exclude_none=True, exclude={"parse_error"})
        assert chunks[-1].choices[0].finish_reason == choice.finish_reason
        return choice


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
