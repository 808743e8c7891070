"""Rows given as vectors, hidden states, and the text decoders of image-text checkpoints."""

import pytest
import tiny
from runners import assert_like, driver
from safetensors.torch import load_file, save_file

from framework.sampling import SamplingRules
from framework_native.models.sources import open_model
from framework_native.scheduling.plan import Chunk, Embedded, StepPlan

IDS = tiny.random_ids(20)
# The second run of vectors crosses from one step into the next, and lies over ids that have no embedding.
PICTURED = {
    "ids": IDS + [10**6] * 3,
    "embedded": [Embedded(2, tiny.random_vectors(5)), Embedded(20, tiny.random_vectors(3, seed=1))],
}


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "granite"])
def test_vectors_and_hidden_states_equal_transformers_in_a_mixed_batch(family, kernels):
    settings = {"embedding_multiplier": 3.0} if family == "granite" else {}
    model, texts = tiny.random_model(family, **settings), [IDS[:7], PICTURED, IDS]
    with driver(model, kernels=kernels) as native:
        together = native.run(*texts)
        if kernels == "auto":
            assert together == [native.run(text)[0] for text in texts]
    for tokens, text in zip(together, texts, strict=True):
        assert_like(model, tokens, text)


def test_only_the_draws_that_ask_get_a_state_past_one_chunk_of_logits(model):
    ids = tiny.random_ids(70)
    draws = [SamplingRules(hidden_states=row % 3 == 0).draw(row, 0, []) for row in range(70)]
    with driver(model) as native:
        tokens = native.runner.start(StepPlan([Chunk(0, ids, [list(range(5))])], list(range(70))), draws)()
        (alone,) = native.runner.start(StepPlan([Chunk(0, ids, [list(range(5))])], [69]), draws[:1])()
    assert [len(token.hidden) for token in tokens] == [48 * (row % 3 == 0) for row in range(70)]
    assert tokens[69].hidden == alone.hidden


@pytest.mark.parametrize(
    ("family", "tied"), [("idefics3", False), ("smolvlm", True), ("llava", False), ("llava", True)]
)
def test_the_text_decoder_of_an_image_text_model(tmp_path, family, tied):
    model = tiny.random_image_text_model(family, tie_word_embeddings=tied, pad_token_id=1)
    with driver(model) as native:
        (expected,) = native.run(PICTURED)
        assert native.architecture.takes_images
    assert_like(model, expected, PICTURED)

    path = tiny.save(tmp_path, model, save_original_format=False) / "model.safetensors"
    new = {name: tensor.clone() for name, tensor in load_file(path).items()}
    old = {old_llava_name(name): tensor for name, tensor in new.items()}
    for tensors in [new, old] if family == "llava" else [new]:
        save_file(tensors, path)
        with driver(tmp_path) as native:
            assert native.run(PICTURED) == [expected]
        vision = {name for name in tensors if not any(part in name for part in ("text_", "language_", "lm_head"))}
        assert set(open_model(tmp_path, native.options).weights.vision_tensors()) == vision


def old_llava_name(name):
    name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
    return name.replace("lm_head", "language_model.lm_head")
