import itertools

import pytest
import tiny
from checks import one
from hypothesis import given
from hypothesis import strategies as st
from scripted import ScriptedEngine
from transformers import ByT5Tokenizer

from framework import InferRequest
from framework.pipeline.output.text_stream import TextStream

TEXT = st.text("abé🙂 ", max_size=24)
STOPS = st.lists(st.text("abé🙂 ", min_size=1, max_size=4), max_size=3)
CUTS = st.lists(st.integers(0, 96))


def pieces_of(data, cuts):
    return [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]


def run(pieces, stops=(), keep_stop=False):
    stream, deltas = TextStream(stops, keep_stop), []
    for number, piece in enumerate(pieces, 1):
        deltas.append(stream.push(piece, last=number == len(pieces)))
        if stream.stopped_by is not None:
            break
    return deltas, stream.stopped_by


@given(st.binary(max_size=40) | TEXT.map(str.encode), CUTS)
def test_deltas_join_to_the_whole_text_for_every_chunking(data, cuts):
    assert "".join(run(pieces_of(data, cuts))[0]) == data.decode(errors="replace")


@given(TEXT, CUTS, STOPS, st.booleans())
def test_text_ends_at_the_earliest_stop_and_none_of_it_leaks(text, cuts, stops, keep_stop):
    pieces = pieces_of(text.encode(), cuts)
    expected, expected_stop = text, None
    for so_far in (data.decode(errors="ignore") for data in itertools.accumulate(pieces)):
        if found := [(so_far.find(stop), stop) for stop in stops if stop in so_far]:
            start, expected_stop = min(found)
            expected = so_far[:start] + (expected_stop if keep_stop else "")
            break
    deltas, stopped_by = run(pieces, stops, keep_stop)
    assert ("".join(deltas), stopped_by) == (expected, expected_stop)


def test_text_is_held_only_while_it_could_start_a_stop():
    assert run([b"a", b"b", b"x", b"ab"], ["abc"])[0] == ["", "", "abx", "ab"]


def texts(engine, request="Go.", **config):
    """The whole text, having checked that the stream gives the same."""
    text = one(engine, request, **config).text
    assert "".join(chunk.text for chunk in one(engine, request, stream=True, **config)) == text
    return text


def test_a_stop_across_tokens():
    engine = ScriptedEngine("red, green, blue")
    assert texts(engine, stop=["een, b"]) == "red, gr"
    assert texts(engine, stop=["een, b"], include_stop_str_in_output=True) == "red, green, b"


@pytest.mark.parametrize("stops", [["day", "hur"], ["hur", "day"]])
def test_position_beats_list_order(stops):
    engine = ScriptedEngine(" Thursday")
    assert len(engine.script) == 2
    assert texts(engine, stop=stops) == " T"


def test_spaces_are_not_cleaned_up():
    tokenizer = tiny.byte_tokenizer(clean_up_tokenization_spaces=True)
    assert texts(ScriptedEngine("x , y . it 's", tokenizer)) == "x , y . it 's"


def test_special_tokens_are_skipped_unless_wanted():
    engine = ScriptedEngine("a<|turn|>b")
    assert texts(engine) == "ab"
    assert texts(engine, skip_special_tokens=False) == "a<|turn|>b"
    assert texts(engine, skip_special_tokens=False, include_stop_str_in_output=True) == "a<|turn|>b</s>"


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, tiny.metaspace_tokenizer])
def test_the_first_space_and_split_characters_survive(make):
    tokenizer = make()
    whole = tokenizer.encode("good night 🙂 nights")
    engine = ScriptedEngine([*whole[1:], tiny.EOS], tokenizer)
    request = InferRequest(prompt_token_ids=whole[:1])
    assert texts(engine, request) == " night 🙂 nights"
    entries = one(engine, request, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == " night 🙂 nights</s>".encode()
    assert engine.detokenize(whole) == "good night 🙂 nights"


def test_a_reply_does_not_start_with_the_space_that_marks_a_word():
    tokenizer = tiny.metaspace_tokenizer()
    assert texts(ScriptedEngine("good night", tokenizer, chat_template="{{ messages[0].content }}")) == "good night"


def test_a_python_tokenizer_of_bytes_keeps_whole_characters():
    assert texts(ScriptedEngine("café 日本🙂", ByT5Tokenizer())) == "café 日本🙂"


@given(st.lists(st.integers(0, tiny.VOCAB - 1), max_size=20))
def test_any_ids_decode_as_the_tokenizer_does(token_ids):
    assert _ENGINE.detokenize(token_ids) == _TOKENIZER.decode(token_ids)


_TOKENIZER = tiny.byte_tokenizer()
_ENGINE = ScriptedEngine(tokenizer=_TOKENIZER)
