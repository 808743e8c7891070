"""Most tokens only add their text, and take a shortcut past the readers."""

from unittest import mock

import pytest
import tiny
from checks import one
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import ScriptedEngine

from framework.pipeline.output.choice import TokenChoice


@pytest.fixture(scope="module", params=[tiny.byte_tokenizer, tiny.metaspace_tokenizer])
def engine(request):
    return ScriptedEngine(tokenizer=request.param(), chat_template="{{ messages[0].content }}")


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["good", "night", " ", "é", "🙂", "\n"]), max_size=8).map("".join))
def test_remembered_pieces_join_to_the_tokenizers_own_text(engine, text):
    token_ids = engine.tokenize(text)
    assert engine.detokenize(token_ids) == engine.tokenizer.decode(token_ids, skip_special_tokens=True)


@settings(max_examples=25)
@given(st.data(), st.lists(st.sampled_from(["t g", "d", "🙂", " night "]), max_size=2), st.integers(0, 6))
def test_the_shortcut_for_plain_tokens_changes_no_chunk(engine, data, stops, min_tokens):
    some = [*engine.tokenize("good night 🙂 é nights"), tiny.EOS]
    engine.script = data.draw(st.lists(st.sampled_from(some), min_size=24, max_size=24))
    config = {"max_tokens": 24, "stop": stops, "min_tokens": min_tokens, "n": 2, "logprobs": True, "stream": True}
    quick = [chunk.choices for chunk in one(engine, "good", **config)]
    with mock.patch.object(TokenChoice, "add_plain", return_value=False):
        assert [chunk.choices for chunk in one(engine, "good", **config)] == quick
