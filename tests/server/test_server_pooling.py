"""The routes of embedding models and classifiers, and the remote backends that call them."""

import asyncio
import contextlib

import numpy as np
import openai
import pooling_models
import pytest
import tiny

from framework import InvalidRequestError, UnsupportedError, load_engine
from framework.testing import check_engine

TEXTS = ["good night", "A blue river runs on Thursday.", "x"]
CHAT = [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "The blue one."}]


@pytest.fixture(scope="module")
def serving(served):
    with contextlib.ExitStack() as stack:

        def start(path, **options):
            engine = stack.enter_context(load_engine(path, "native", threads=1))
            return stack.enter_context(contextlib.closing(type(served)(engine, **options)))

        yield start


@pytest.fixture(scope="module")
def embedder(serving, tmp_path_factory, model):
    path = pooling_models.save_embedder(tmp_path_factory.mktemp("embedder"), model.model, {"pooling_mode": "mean"})
    return serving(path, max_queue=100, max_reply_bytes=80_000)


@pytest.fixture(scope="module")
def rater(serving, tmp_path_factory):
    model = pooling_models.classifier(labels={0: "bad", 1: "good"})
    return serving(tiny.save(tmp_path_factory.mktemp("rater"), model), max_body_bytes=10_000)


def test_openais_client_gets_the_engines_embeddings(embedder):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="default", input=TEXTS, dimensions=8)
    assert [each.embedding for each in reply.data] == embedder.engine.embed(TEXTS, dimensions=8).tolist()
    assert reply.usage.prompt_tokens == sum(each.prompt_tokens for each in embedder.engine.pool("embed", TEXTS))
    (found,) = embedder.post("/v1/embeddings", input=[5, 6])["data"]
    assert found["embedding"] == embedder.engine.embed([{"prompt_token_ids": [5, 6]}])[0].tolist()
    assert embedder.http.get("/health_generate").status_code == 200


def test_classify_gives_probabilities_and_rerank_the_best_first(rater):
    (logits,) = rater.engine.classify([CHAT])
    (found,) = rater.post("/classify", messages=CHAT)["data"]
    assert found["probs"] == pytest.approx(np.exp(logits) / np.exp(logits).sum())
    assert found["label"] == ["bad", "good"][logits.argmax()]
    results = rater.post("/v1/rerank", query="Hi", documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=2)["results"]
    ranked = [(each["index"], each["relevance_score"], each["document"]["text"]) for each in results]
    assert ranked == rater.engine.rerank("Hi", TEXTS, top_n=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input is required"),
        ({"input": []}, "from 1 to 100"),
        ({"input": ["x"] * 101}, "--max-queue"),
        ({"input": ["x"] * 99}, "--max-reply-bytes"),
        ({"input": ["x", 5]}, "input.1"),
        ({"input": ["x", "y" * 99]}, "input 1: the input has 101 tokens"),
        ({"input": "y" * (2 << 20), "truncate_prompt_tokens": -1}, "the limit is"),
        ({"input": "x", "truncate_prompt_tokens": 5}, "cannot do truncate_prompt_tokens"),
        ({"input": "x", "dimension": 5}, "did you mean 'dimensions'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused(embedder, body, message):
    assert message in embedder.refusal("/v1/embeddings", **body)
    assert embedder.traffic.choices == 0


def test_each_route_refuses_the_wrong_model_and_keeps_the_guards(served, embedder, rater):
    assert "cannot embed" in served.refusal("/v1/embeddings", input="x")
    assert "cannot generate" in embedder.refusal("/v1/completions", prompt="x")
    assert "unknown model" in rater.refusal("/classify", 404, input="x", model="other")
    assert "once for each" in rater.refusal("/v1/rerank", query="x" * 400, documents=["y"] * 30)
    assert "limit" in rater.refusal("/classify", 413, input="x" * 20_000)
    assert rater.http.post("/classify", json={"input": "x"}, headers={"host": "other.example"}).is_client_error


@pytest.mark.parametrize("options", [{}, {"server": "generic"}], ids=["own", "generic"])
def test_a_remote_engine_embeds_as_the_local_one(embedder, options):
    local, texts = embedder.engine, TEXTS * 12
    with load_engine(local.info.model, "openai", base_url=embedder.url, tokenizer=False, **options) as remote:
        assert np.array_equal(remote.embed(texts, prompt="Ask: "), local.embed(texts, prompt_name="query"))
        assert np.array_equal(asyncio.run(remote.embed_async(TEXTS, dimensions=4)), local.embed(TEXTS, dimensions=4))
        results = remote.embed(["x", "y" * 99, "", "z"], return_exceptions=True)
        assert [isinstance(each, InvalidRequestError) for each in results] == [False, True, True, False]
        with pytest.raises(InvalidRequestError, match="input 1"):
            remote.embed(["x", "y" * 99])
        if options:
            with pytest.raises(UnsupportedError, match="cannot truncate"):
                remote.embed(TEXTS, truncate=True)


def test_a_remote_engine_classifies_and_reranks_as_the_local_one(rater):
    local, inputs = rater.engine, [CHAT, ("Hi", "there"), *TEXTS, {"prompt_token_ids": [5, 6]}]
    with load_engine(local.info.model, "vllm", base_url=rater.url) as remote:
        assert (remote.info.task, remote.info.labels) == ("classify", ["bad", "good"])
        assert np.array_equal(remote.classify(inputs), local.classify(inputs))
        assert remote.rerank("Hi", TEXTS) == local.rerank("Hi", TEXTS)


@pytest.mark.parametrize(("name", "own_check"), [("embedder", "embedding_options"), ("rater", "reranking")])
def test_the_kit_passes_on_both_sides(request, name, own_check):
    served = request.getfixturevalue(name)
    with load_engine(served.engine.info.model, "openai", base_url=served.url) as remote:
        for engine in (served.engine, remote):
            report = check_engine(engine)
            assert report.ok and {"pooling_batches", "pooling_limits", own_check} <= set(report.named("passed")), report
