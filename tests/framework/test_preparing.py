"""What is worked out for a request, and how often."""

import dataclasses

import pydantic
import pytest
import tiny
import transformers
from scripted import ScriptedEngine

from framework import Capabilities

CHAT = [{"role": "user", "content": "Hi"}]


def test_a_template_is_rendered_once_so_the_ids_are_those_of_the_text():
    engine = ScriptedEngine(chat_template="{{ messages[0].content }} at {{ strftime_now('%S.%f') }}")
    request = engine.preparer.prepare(CHAT, None)
    assert engine.detokenize(request.prompt_token_ids) == request.prompt_text


def test_a_tokenizer_that_frames_chats_itself_decides_the_ids():
    class Framing(transformers.PreTrainedTokenizerFast):
        def apply_chat_template(self, *arguments, tokenize, **keywords):
            return [7, 8] if tokenize else "Hi"

    tokenizer = Framing(tokenizer_object=tiny.byte_tokenizer().backend_tokenizer, chat_template="{{ messages }}")
    assert ScriptedEngine(tokenizer=tokenizer).tokenize(CHAT) == [7, 8]


def test_a_classes_schema_is_built_once():
    class Steered(ScriptedEngine):
        steered = True

    class Verdict(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(json_schema_extra=lambda schema: built.append(schema))
        ok: bool

    built = []
    Steered(capabilities=Capabilities.steered()).submit("Hi", {"json_schema": Verdict})
    assert len(built) == 1


@pytest.mark.parametrize(("asked", "produced"), [(0, 1), (5, 5), (None, 254), (999, 254)])
def test_the_tokens_to_produce_follow_the_config(asked, produced):
    request = ScriptedEngine().preparer.prepare({"prompt_token_ids": [5, 6]}, {"max_tokens": asked})
    assert request.max_tokens == produced
    assert dataclasses.replace(request, config=request.config.model_copy(update={"max_tokens": 2})).max_tokens == 2
