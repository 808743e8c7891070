import asyncio
import json

import numpy as np
import pooling_models
import pytest
import tiny
import torch
import transformers
from pooling_models import classifier, framing_tokenizer, save_embedder

from framework import BatchError, InferRequest, InvalidRequestError, UnsupportedError, load_engine

TEXTS = ["good night", "A blue river runs through the green night on Thursday.", "x", "good night, good night, river"]
CHAT = [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "The blue one."}]
LAST = {"pooling_mode_lasttoken": True}
CHUNKED = {"max_num_batched_tokens": 7, "block_size": 4}


def load(model, backend, **options):
    return load_engine(model, backend, **({"threads": 1} if backend == "native" else {}), **options)


@torch.no_grad()
def states(model, text):
    return model(torch.tensor([framing_tokenizer()(text).input_ids])).last_hidden_state[0]


@torch.no_grad()
def logits(model, ids, **more):
    return model(torch.tensor([ids]), **more).logits[0].numpy()


def unit(vector):
    return (vector / vector.norm()).numpy()


@pytest.fixture(scope="module")
def decoder():
    return tiny.random_model("qwen3", head_dim=16).model


@pytest.fixture(scope="module")
def embedder(tmp_path_factory, decoder, backend):
    with load(save_embedder(tmp_path_factory.mktemp("embedder"), decoder, LAST), backend) as engine:
        yield engine


@pytest.fixture(scope="module")
def rater(tmp_path_factory):
    model = classifier()
    return model, tiny.save(tmp_path_factory.mktemp("rater"), model)


def test_embeddings_are_pooled_and_normalised_as_the_files_say(embedder, decoder):
    found = embedder.embed(TEXTS)
    assert (found.shape, found.dtype) == ((4, 48), np.float32)
    np.testing.assert_allclose(found, [unit(states(decoder, text)[-1]) for text in TEXTS], atol=1e-5)
    np.testing.assert_allclose(asyncio.run(embedder.embed_async(TEXTS)), found, atol=1e-6)
    info = embedder.info
    assert (info.task, info.embedding_size, info.prompts, info.max_model_len) == ("embed", 48, {"query": "Ask: "}, 64)
    assert embedder.embed([]).shape == (0, 48)


def test_prompts_dimensions_and_normalising_are_options(embedder, decoder):
    last = states(decoder, "Ask: x")[-1]
    np.testing.assert_allclose(embedder.embed(["x"], prompt_name="query", dimensions=8)[0], unit(last[:8]), atol=1e-5)
    np.testing.assert_allclose(embedder.embed(["x"], prompt="Ask: ", normalize=False)[0], last, atol=1e-4)


def test_an_overlong_input_is_refused_unless_it_may_be_cut(embedder):
    with pytest.raises(InvalidRequestError, match="input 1: the input has 72 tokens, but the model reads 64"):
        embedder.embed(["x", "y" * 70])
    first, second = embedder.embed(["x", "y" * 70], return_exceptions=True)
    assert first.shape == (48,) and isinstance(second, InvalidRequestError)
    np.testing.assert_allclose(embedder.embed(["y" * 70], truncate=True), embedder.embed(["y" * 62]), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda engine: engine.infer(["Hi"]), UnsupportedError, "embedding model, which cannot generate"),
        (lambda engine: engine.score([("a", "b")]), UnsupportedError, "cannot generate or score"),
        (lambda engine: engine.classify(["Hi"]), UnsupportedError, "cannot classify; use embed"),
        (lambda engine: engine.embed("Hi"), InvalidRequestError, "expected a list"),
        (lambda engine: engine.embed([""]), InvalidRequestError, "empty"),
        (lambda engine: engine.embed([None]), InvalidRequestError, "input 0"),
        (lambda engine: engine.embed(["x"], dimensions=49), InvalidRequestError, "have 48"),
        (lambda engine: engine.embed(["x"], prompt_name="quary"), InvalidRequestError, "did you mean 'query'"),
        (lambda engine: engine.embed(["x"], truncated=True), InvalidRequestError, "did you mean 'truncate'"),
        (lambda engine: engine.embed([{"prompt_token_ids": [9999]}]), InvalidRequestError, "id 9999"),
    ],
)
def test_what_is_wrong_is_said(embedder, call, error, message):
    with pytest.raises(error, match=message):
        call(embedder)


def test_a_language_model_embeds_only_if_told_how(engine, backend, model):
    with pytest.raises(UnsupportedError, match=r"language model, which cannot embed.*pooling="):
        engine.embed(["x"])
    with load(model, backend, pooling="mean", tokenizer=framing_tokenizer()) as pooled:
        np.testing.assert_allclose(pooled.embed(TEXTS[:1])[0], states(model.model, TEXTS[0]).mean(0), atol=1e-4)


def test_every_mode_a_dense_layer_and_a_prompt_that_is_left_out(tmp_path, decoder, backend):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    dense, pooling = torch.nn.Linear(6 * 48, 10), {"pooling_mode": modes, "include_prompt": False}
    save_embedder(tmp_path, decoder, pooling, dense, normalize=False, default_prompt_name="query")
    rows = states(decoder, f"Ask: {TEXTS[1]}")[6:]
    weights = torch.arange(7, 7 + len(rows))[:, None]
    parts = [
        rows[0],
        rows.amax(0),
        rows.mean(0),
        rows.sum(0) / len(rows) ** 0.5,
        (rows * weights).sum(0) / weights.sum(),
    ]
    with load(tmp_path, backend, **CHUNKED if backend == "native" else {}) as engine, torch.no_grad():
        np.testing.assert_allclose(engine.embed(TEXTS)[1], dense(torch.cat([*parts, rows[-1]])).tanh(), atol=1e-4)


def test_a_module_that_is_not_implemented_is_refused(tmp_path, decoder):
    path = save_embedder(tmp_path, decoder, LAST) / "modules.json"
    path.write_text(path.read_text().replace("models.Normalize", "models.LayerNorm"))
    with pytest.raises(UnsupportedError, match="modules: Transformer, Pooling, LayerNorm"):
        load_engine(tmp_path)


def test_the_pooling_files_are_in_the_fingerprint(tmp_path, decoder):
    with load(save_embedder(tmp_path, decoder, LAST), "native") as engine:
        before = engine.fingerprint()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    with load(tmp_path, "native") as engine:
        assert engine.fingerprint() != before


def test_a_classifier_gives_the_logits_of_transformers(rater, backend):
    model, path = rater
    tokenizer = tiny.byte_tokenizer()
    chat = tokenizer.apply_chat_template(CHAT, return_dict=False)  # which ends in the padding's id
    expected = [logits(model, ids) for ids in (chat, chat, *tokenizer(TEXTS).input_ids)]
    with load(path, backend) as engine:
        found = engine.classify([CHAT, ("Name a river.", "The blue one."), *TEXTS])
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert (engine.info.task, engine.info.labels) == ("classify", ["bad", "fair", "good"])
        plain, spelt = engine.pool("classify", [("Hi", "a"), ("Hi", "a</s>")])
        assert spelt.prompt_tokens == plain.prompt_tokens + len("</s>")
        with pytest.raises(UnsupportedError, match="one or two labels"):
            engine.rerank("Hi", TEXTS)
        engine.update_weights(changed := tiny.nudged(model))
        np.testing.assert_allclose(engine.classify([CHAT])[0], logits(changed, chat), atol=1e-4)


def test_native_gives_the_same_bits_in_any_batch_and_from_the_cache(rater):
    with load(rater[1], "native") as engine, load(rater[1], "native", **CHUNKED, num_blocks=16) as chunked:
        alone = np.concatenate([engine.classify([text]) for text in TEXTS])
        assert np.array_equal(chunked.classify(TEXTS * 3), np.tile(alone, (3, 1)))
        (hit,) = engine.pool("classify", TEXTS[1:2])
        assert hit.cached_tokens == 16 and np.array_equal(hit.values, alone[1])
        assert engine.pool("classify", TEXTS[1:2], cache_salt="mine")[0].cached_tokens == 0
        assert chunked.stats().used_blocks == 0


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_classifier_of_tokens_gives_a_row_for_each(backend, family):
    model, tokenizer = classifier(family, transformers.AutoModelForTokenClassification), tiny.byte_tokenizer()
    with load(model, backend, tokenizer=tokenizer) as engine:
        for found, text in zip(engine.classify(TEXTS), TEXTS, strict=True):
            np.testing.assert_allclose(found, logits(model, tokenizer(text).input_ids), atol=1e-4)


def test_native_runs_the_head_of_qwens_process_reward_models(tmp_path):
    model = classifier("qwen2", transformers.AutoModelForTokenClassification, {0: "wrong", 1: "right"})
    model.score = torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.ReLU(), torch.nn.Linear(48, 2))
    tiny.edit_config(tiny.save(tmp_path, model), architectures=["Qwen2ForProcessRewardModel"])
    with load(tmp_path, "native") as engine:
        (found,) = engine.classify([InferRequest(prompt_token_ids=[5, 6, 7])])
    np.testing.assert_allclose(found, logits(model, [5, 6, 7]), atol=1e-4)


def test_outputs_that_are_not_finite_fail_their_input_alone(backend):
    model = classifier()
    with torch.no_grad():
        model.model.embed_tokens.weight[9] = torch.nan
    with load(model, backend, tokenizer=tiny.byte_tokenizer()) as engine, pytest.raises(BatchError, match="NaN") as got:
        engine.classify([{"prompt_token_ids": [5, 9]}, {"prompt_token_ids": [5, 6]}])
    np.testing.assert_allclose(got.value.results[1].values, logits(model, [5, 6]), atol=1e-4)


def test_encoders_go_to_transformers(tmp_path):
    model = pooling_models.bert()
    with load_engine(save_embedder(tmp_path, model, {"pooling_mode_mean_tokens": True})) as engine:
        assert engine.info.backend == "transformers"
        np.testing.assert_allclose(
            engine.embed(TEXTS), [unit(states(model, each).mean(0)) for each in TEXTS], atol=1e-5
        )


def test_a_cross_encoder_ranks_pairs_that_are_cut_as_its_tokenizer_cuts_them(tmp_path):
    model, tokenizer = (
        pooling_models.bert(transformers.AutoModelForSequenceClassification, num_labels=1),
        framing_tokenizer(),
    )
    with load_engine(tiny.save(tmp_path, model, tokenizer), max_model_len=16) as engine:
        for query in ("abc", "abcdefghijklmnop"):
            pairs = [tokenizer(query, text, truncation=True, max_length=16, return_tensors="pt") for text in TEXTS]
            scores = [model(**pair).logits.sigmoid().item() for pair in pairs]
            ranked = engine.rerank(query, TEXTS, top_n=3, truncate=True)
            assert [each.score for each in ranked] == pytest.approx(sorted(scores, reverse=True)[:3], abs=1e-6)
            assert all(each == (each.index, pytest.approx(scores[each.index]), TEXTS[each.index]) for each in ranked)
        assert asyncio.run(engine.rerank_async("abc", ["x"])) == engine.rerank("abc", ["x"])


def test_a_pair_in_a_chat_template_loses_its_longer_text_first(rater, backend):
    frame = len(tiny.byte_tokenizer()("[Be kind.]<|turn|>user: </s><|turn|>assistant: </s>").input_ids)
    with load(rater[1], backend, max_model_len=frame + 20) as engine:
        long = [("x" * 90, "yes"), ("why", "y" * 90), ("x" * 90, "y" * 99), ("é" * 90, "yes"), ("a", "b")]
        cut = [("x" * 17, "yes"), ("why", "y" * 17), ("x" * 10, "y" * 10), ("é" * 8, "yes"), ("a", "b")]
        np.testing.assert_allclose(engine.classify(long, truncate=True), engine.classify(cut), atol=1e-5)
