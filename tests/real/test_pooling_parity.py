"""Real embedding models and cross-encoders against sentence-transformers, and SmolLM2 against transformers."""

import numpy as np
import pytest
import torch
import transformers

from framework import Activations, InferRequest, Steering, load_engine

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["How many people live in Berlin?", "  Berlin has 3.5 million.\n", "Café, 東京 and 🙂", "Rain fell. " * 200]


def test_minilm_and_a_cross_encoder_match_sentence_transformers():
    oracle = pytest.importorskip("sentence_transformers")
    embedder, reranker = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    with load_engine(embedder) as engine:
        gaps = [abs(engine.embed(TEXTS, truncate=True) - oracle.SentenceTransformer(embedder).encode(TEXTS)).max()]
    with load_engine(reranker) as engine:
        scores = [each.score for each in sorted(engine.rerank(TEXTS[0], TEXTS, truncate=True))]
        gaps.append(abs(scores - oracle.CrossEncoder(reranker).predict([(TEXTS[0], text) for text in TEXTS])).max())
    print("largest differences:", gaps)
    assert max(gaps) < 1e-4


@torch.no_grad()
def test_smollm2_with_a_classifiers_head_matches_transformers_with_the_same_bits_in_any_batch():
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SMOL, num_labels=3, dtype="float32").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": text}] for text in TEXTS[:3]]
    expected = [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0] for chat in chats]
    with load_engine(model, "native", tokenizer=tokenizer, max_num_batched_tokens=40) as engine:
        together = engine.classify(chats)
        engine.flush_cache()
        assert np.array_equal(together, np.concatenate([engine.classify([chat]) for chat in chats]))
    print("largest difference:", gap := abs(together - torch.stack(expected).numpy()).max())
    assert gap < 1e-3


@torch.no_grad()
def test_smollm2s_activations_and_steered_logprobs_match_forward_hooks():
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), []
    vector = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    config = {
        "max_tokens": 4,
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": True,
        "activations": Activations(layers=15),
    }
    with load_engine(SMOL, "native", dtype="float32") as engine:
        (response,) = engine.infer(
            [InferRequest(prompt=TEXTS[0])], config | {"steering": Steering(vector=vector, layers=8)}
        )
    model.model.layers[8].register_forward_hook(lambda module, inputs, output: output + vector)
    model.model.layers[15].register_forward_hook(lambda module, inputs, output: seen.append(output[0].numpy()))
    (choice,) = response.choices
    logprobs = model(torch.tensor([response.prompt_token_ids + choice.token_ids[:-1]])).logits[0, -4:].log_softmax(-1)
    expected = logprobs[range(4), choice.token_ids].numpy()
    gaps = (
        abs(choice.activations[15] - seen[0]).max(1),
        abs([each.logprob for each in choice.logprobs.content] - expected),
    )
    print("largest differences, by position and by token:", *gaps)
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected, abs=1e-3)
    # The first token's stream reaches tens of thousands, where float32 itself has steps above 0.001.
    np.testing.assert_allclose(choice.activations[15], seen[0], atol=1e-3, rtol=1e-5)
