"""The `embed` and `classify` commands."""

import numpy as np
import pooling_models
import pytest
import tiny

from framework import load_engine

TEXTS = ["A cat", "sat on", "x" * 200, "the mat"]


def test_embed_resumes_and_writes_the_engines_own_rows(files, command, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    model = pooling_models.save_embedder(tmp_path / "model", pooling_models.bert(), {"pooling_mode_mean_tokens": True})
    files.write([{"text": text, "temperature": "warm"} for text in TEXTS])
    files.output = tmp_path / "out.parquet"
    status, _, error = command("embed")
    assert status == 2 and "embed" in error and not files.output.exists()  # a language model
    flags = ["-m", str(model), "--prompt-name", "query", "--dimensions", "8"]
    assert command("embed", *flags, "--limit", "2")[0] == 0
    assert "dimensions was 8 and is now 4" in command("embed", *flags[:-1], "4")[2]
    status, _, error = command("embed", *flags)
    assert status == 1 and "2 of them from an earlier run" in error and "1 failed, first line 3" in error
    column = parquet.read_table(files.output)["embedding"]
    with load_engine(model) as engine:
        expected = engine.embed([*TEXTS[:2], TEXTS[3]], prompt_name="query", dimensions=8)
    assert column.type.value_type == "float32" and not column[2].is_valid
    np.testing.assert_allclose(column.drop_null().to_pylist(), expected, atol=1e-6)


def test_classify_takes_pairs_and_whole_conversations(files, command, tmp_path):
    model = tiny.save(tmp_path / "model", pooling_models.classifier())
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
    with load_engine(model) as engine:
        (logits,) = engine.classify([chat])
    pairs = [
        {"text": "Hi", "reply": "Yo"},
        {"prompt": chat[:1], "reply": chat[1:]},
        {"messages": chat[:1], "reply": "Yo"},
    ]
    for rows, flags in [([{"messages": chat}, {"conversations": turns}], []), (pairs, ["--pair-field", "reply"])]:
        files.write(rows)
        assert command("classify", "-m", str(model), "--overwrite", *flags)[0] == 0
        assert files.read("logits") == [logits.tolist()] * len(rows)
        assert set(files.read("predicted_label")) == {pooling_models.LABELS[logits.argmax()]}
