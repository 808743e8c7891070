import math
from unittest import mock

import pytest
import tiny
import torch
from echo_engine import EchoEngine
from hypothesis import given
from hypothesis import strategies as st

from framework.apps.cli import flags
from framework.apps.jobs import long_text
from framework.apps.jobs.windows import sliding_windows

TEXT = "good night, blue river; café Thursday 東京\n\n" * 4


def oracle(model, context, continuation):
    with torch.no_grad():
        logprobs = model(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(continuation)), continuation].sum().item()


@given(st.integers(0, 60), st.integers(2, 12), st.data())
def test_windows_score_every_token_once_after_all_the_context_that_fits(length, window, data):
    stride, ids = data.draw(st.integers(1, window - 1)), list(range(length))
    windows = list(sliding_windows(ids, window, stride))
    assert [token for _, continuation in windows for token in continuation] == ids
    assert [(context, len(rest)) for context, rest in windows[:1]] == [([], min(length, window - 1))][:length]
    for context, continuation in windows[1:]:
        assert context + continuation == ids[: continuation[-1] + 1][-window:]
        assert context and (len(continuation) == stride or continuation[-1] == length - 1)


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, tiny.metaspace_tokenizer])
def test_a_text_in_slices_has_the_ids_of_the_whole(make):
    tokenizer, lengths = make(), []

    def tokenize(text):
        lengths.append(len(text))
        return tokenizer.encode(text, add_special_tokens=False)

    with mock.patch.multiple(long_text, _SLICE_LENGTH=17, _MARGIN=12):
        sliced = long_text.tokenize_in_slices(TEXT, tokenize)
    assert max(lengths) < 50 and list(sliced) == tokenize(TEXT)


def test_perplexity_matches_transformers(files, command, model):
    ids = tiny.byte_tokenizer().encode(TEXT)
    whole = [tiny.BOS, *ids]
    starts = [1, *range(32, len(whole), 10)]
    spans = zip(starts, [*starts[1:], len(whole)], strict=True)
    expected = sum(oracle(model, whole[max(0, end - 32) : start], whole[start:end]) for start, end in spans)

    files.write([{"Text": TEXT}, {"Text": ""}, {"Text": "good"}])
    arguments = ["score", "--window", "32", "--stride", "10", "--per-token"]
    assert command(*arguments, "--limit", "1")[0] == 0
    status, _, report = command(*arguments)
    long, empty, short = files.read()
    assert long["logprob"] == pytest.approx(expected, abs=1e-2)
    assert [token["token_id"] for token in long["token_logprobs"]] == ids
    assert long["counts"] == {"tokens": len(ids), "words": 28, "bytes": len(TEXT.encode())}
    for column, count in [("perplexity", len(ids)), ("word_perplexity", 28), ("byte_perplexity", len(TEXT.encode()))]:
        assert long[column] == pytest.approx(math.exp(-expected / count), rel=1e-3)
    assert 2 ** long["bits_per_byte"] == pytest.approx(long["byte_perplexity"])
    assert (status, empty["error"]["message"]) == (1, "the text is empty")
    total = math.exp(-(long["logprob"] + short["logprob"]) / (len(ids) + 1))
    assert f" perplexity {total:.7g}," in report and "(window 32, stride 10)" in report
    assert "stride was 10 and is now 16" in command("score", "--window", "32", "--per-token")[2]

    files.write(TEXT, "book.txt")
    assert command(*arguments, "--whole", "--overwrite")[0] == 0
    assert files.read("logprob") == [long["logprob"]]


def test_every_window_starts_with_the_bos_that_the_tokenizer_adds(files, command, model, tmp_path):
    tokenizer = tiny.byte_tokenizer(adds_bos=True)
    ids = tokenizer.encode("abcdefghijklm", add_special_tokens=False)
    spans = [(0, 0, 7), (4, 7, 11), (6, 11, 13)]
    expected = sum(oracle(model, [tiny.BOS, *ids[first:start]], ids[start:end]) for first, start, end in spans)
    files.write(["abcdefghijklm", "<s>abcdefghijklm"])
    saved = tiny.save(tmp_path / "model", model, tokenizer)
    assert command("score", "--window", "8", "--stride", "4", "--model", str(saved))[0] == 0
    assert files.read("logprob") == pytest.approx([expected] * 2, abs=1e-3)


def test_a_row_keeps_its_adapter_images_and_tools(files, command, model, tmp_path):
    tiny.random_adapter(tmp_path / "lora", model)
    chat, tool = [{"role": "user", "content": "Hi"}], {"type": "function", "function": {"name": "f"}}
    rows = [
        {"text": "good night"},
        {"text": "good night", "adapter": "a"},
        {"context": "", "continuation": "good night", "adapter": "a"},
        {"context": chat, "continuation": "good"},
        {"context": chat, "continuation": "good", "chat_template_kwargs": {"shout": True}},
        {"text": "good", "adapter": "absent"},
        {"text": "good", "images": ["a.png"]},
        {"context": chat, "continuation": "good", "images": ["missing.png"]},
        {"context": chat, "continuation": "good", "tools": [tool]},
    ]
    files.write(rows)
    assert command("score", "--adapter", f"a={tmp_path / 'lora'}")[0] == 1
    base, tuned, paired, plain, shouted = files.read("logprob")[:5]
    assert base != tuned == paired and plain != shouted
    causes = ["unknown adapter", "--keep images", "missing.png", "ignores tools"]
    assert all(cause in error["message"] for cause, error in zip(causes, files.read("error")[5:], strict=True))


def test_a_tables_cells_hold_ids_where_the_whole_column_does(files, command, model):
    files.write('context,continuation\n"[5, 6, 7]","[8, 9]"\n[5 6 7],[8 9]\n', "in.csv")
    assert command("score")[0] == 0
    assert files.read("logprob") == pytest.approx([oracle(model, [5, 6, 7], [8, 9])] * 2, abs=1e-3)
    files.write("text\n[1]\ngood\n", "in.csv")
    assert command("score", "--overwrite")[0] == 0 and files.read("counts")[0]["tokens"] == 3
    files.write('context,continuation\nSorted:,"[1, 2]"\n', "in.csv")
    assert "both as text and as token ids" in command("score", "--overwrite")[2]


def test_pairs_of_text_ids_and_chats(files, command, model):
    tokenizer, chat = tiny.byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    rows = [
        {"context": "good", "continuation": " night"},
        {"context": [5, 6], "continuation": [7, 8]},
        {"context": "", "continuation": "good"},
        {"messages": chat, "continuation": "good"},
        {"context": "x" * 600, "continuation": "y"},
    ]
    files.write(rows)
    assert command("score")[0] == 1
    good, night = tokenizer.encode("good night")
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    pairs = [([good], [night]), ([5, 6], [7, 8]), ([tiny.BOS], [good]), (rendered, tokenizer.encode(" good"))]
    assert files.read("logprob")[:4] == pytest.approx([oracle(model, *pair) for pair in pairs], abs=1e-3)
    assert files.read("is_greedy")[0] is False and files.read("error")[4]["line"] == 5


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([{"q": "a"}], [], "name a text with --field"),
        ([{"continuation": "a"}], [], "no column 'context'"),
        (["a"], ["--window", "8", "--stride", "8"], "from 1 to 7"),
        (["a"], ["--window", "513"], "context is 512"),
        ([{"text": "a", "perplexity": 1}], [], "--output-prefix"),
    ],
)
def test_a_mistake_gets_one_line(files, command, rows, arguments, message):
    files.write(rows)
    status, _, error = command("score", *arguments)
    assert (status, error.count("\n"), message in error, files.output.exists()) == (2, 1, True, False)


def test_a_backend_that_cannot_score_says_so(files, command, monkeypatch):
    monkeypatch.setattr(flags.Setup, "load", lambda *_: EchoEngine())
    files.write(["a"])
    assert command("score") == (2, "", "error: the EchoEngine backend cannot score\n")
