"""M-RoPE, DeepStack and bidirectional images."""

import contextlib
import functools
import gc
import json
from unittest import mock

import psutil
import pytest
import tiny
import torch
import transformers
from checks import bits, is_idle, one, token_ids, wait_until
from pooling_models import framing_tokenizer, save_embedder
from safetensors.torch import load_file, save_file
from seeing import asking, assert_like_transformers, drawn, oracle_inputs
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer
from vision_families import SETTINGS, save_family

from framework import BatchError, InferRequest, UnsupportedError, load_engine
from framework_native.kernels.choice import instruction_sets
from framework_native.options import NativeOptions
from framework_native.vision.tower import Tower

GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": True}
LONG = GREEDY | {"max_tokens": 90}
FORKED = GREEDY | {"max_tokens": 60, "n": 6, "temperature": 1, "seed": 0}
WIDE, TALL = drawn("red", (48, 24)), drawn("green", (16, 40), "rectangle")
LEAD = "So much text that the image lies across position 128, where the CPU kernels start another span of keys. And "
QUESTIONS = [
    asking(LEAD, WIDE, " or ", TALL, "? Say red, red, red, red,"),
    asking("No image."),
    asking(TALL, WIDE),
    asking(LEAD, WIDE, " and?"),
]
REQUESTS = [InferRequest(messages, images=images) for messages, images in QUESTIONS]
DISTINCT = ["qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("vision")
        return folder, *save_family(folder, name)

    return save


@pytest.fixture(scope="module")
def alone(saved):
    @functools.cache
    def answers(name):
        with load_engine(saved(name)[0], "native", enable_prefix_caching=False) as engine:
            return [one(engine, request, **GREEDY) for request in REQUESTS]

    return answers


@pytest.mark.parametrize("name", SETTINGS)
def test_equals_transformers(saved, alone, name):
    folder, model, processor = saved(name)
    for question, response in zip(QUESTIONS[:3], alone(name), strict=False):
        assert_like_transformers(model, oracle_inputs(processor, *question), response)

    inputs = oracle_inputs(processor, *QUESTIONS[0])
    with torch.no_grad():
        expected = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
    for kernels in ("auto", "reference"):
        with load_engine(folder, "native", kernels=kernels, max_num_batched_tokens=37) as engine:
            response = one(engine, REQUESTS[0], prompt_logprobs=0, **GREEDY)
            actual = torch.tensor([each.logprob for each in response.prompt_logprobs[1:]])
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
            assert token_ids(response) == token_ids(alone(name)[0])


@pytest.mark.parametrize("name", DISTINCT)
def test_same_bits_in_a_batch_in_odd_chunks_warm_preempted_and_with_speculation(saved, alone, name):
    expected = list(map(bits, alone(name)))
    with load_engine(saved(name)[0], "native", block_size=4, max_num_batched_tokens=7, speculative="off") as engine:
        assert list(map(bits, engine.infer(REQUESTS, GREEDY))) == expected
        warm = engine.infer(REQUESTS, GREEDY)
        assert list(map(bits, warm)) == expected and warm[0].usage.prompt_tokens_details.cached_tokens > 128

        rollout = InferRequest(prompt_token_ids=warm[0].prompt_token_ids, images=[WIDE, TALL])
        (score,) = engine.score([(rollout, token_ids(warm[0])[0])])
        assert score.logprob == pytest.approx(sum(each.logprob for each in warm[0].choices[0].logprobs.content))
        roomy = [bits(one(engine, REQUESTS[2], **config)) for config in (LONG, FORKED)]

    blocks = (alone(name)[2].usage.prompt_tokens + 100) // 4
    with load_engine(saved(name)[0], "native", block_size=4, num_blocks=blocks, speculative="ngram") as engine:
        assert [bits(one(engine, REQUESTS[2], **config)) for config in (LONG, FORKED)] == roomy
        assert engine.stats().guessed_tokens and engine.stats().preemptions and is_idle(engine)


def test_a_layers_activations_come_before_deepstack_as_a_forward_hook_sees_them(saved):
    (folder, model, processor), seen = saved("qwen3_vl"), []
    with load_engine(folder, "native") as engine:
        response = one(engine, REQUESTS[2], activations={"layers": [0, 1], "positions": "prompt"}, **GREEDY)
    assert_like_transformers(model, inputs := oracle_inputs(processor, *QUESTIONS[2]), response)
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in model.model.language_model.layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: seen.append(call[-1][0].clone())))
        model(**inputs)
    for layer in (0, 1):
        torch.testing.assert_close(torch.tensor(response.activations[layer]), seen[layer], atol=1e-3, rtol=0)


def test_a_prefix_hit_may_end_inside_a_bidirectional_image(saved, alone):
    folder, _, processor = saved("gemma3")
    ids, soft = alone("gemma3")[3].prompt_token_ids, processor.tokenizer.image_token_id
    end = ids.index(soft) + 16
    prompts = [ids[:end], [*ids[: end - 2], 5, soft, soft]]  # the second's image tokens are two runs
    requests = [InferRequest(prompt_token_ids=prompt, images=[WIDE]) for prompt in prompts]
    with load_engine(folder, "native", block_size=4) as engine:
        cold = []
        for request in requests:
            cold.append(bits(one(engine, request, **GREEDY)))
            engine.flush_cache()
        _, warm, split = (one(engine, requests[index], **GREEDY) for index in (0, 0, 1))
    assert end - 16 < warm.usage.prompt_tokens_details.cached_tokens < end
    assert [bits(warm), bits(split)] == cold


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_two_ranks_give_the_same_bits(saved, alone, name):
    with load_engine(saved(name)[0], "native", tensor_parallel_size=2, max_num_batched_tokens=50) as engine:
        assert list(map(bits, engine.infer(REQUESTS, GREEDY))) == list(map(bits, alone(name)))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5_moe", "gemma4"])
def test_new_weights_reach_the_tower_and_the_decoder(saved, alone, name):
    folder, model, processor = saved(name)
    with load_engine(folder, "native") as engine:
        one(engine, REQUESTS[2], **GREEDY)
        engine.update_weights(second := tiny.nudged(model))
        assert_like_transformers(second, oracle_inputs(processor, *QUESTIONS[2]), one(engine, REQUESTS[2], **GREEDY))
        engine.update_weights(folder)
        if name == "qwen3_5_moe":  # as a trainer loads it, with no tower
            engine.update_weights(transformers.AutoModelForCausalLM.from_pretrained(folder))
        assert bits(one(engine, REQUESTS[2], **GREEDY)) == bits(alone(name)[2])


@pytest.mark.parametrize("kernels", instruction_sets())
def test_siglip_on_the_compiled_kernels_follows_float32_and_takes_new_weights(saved, kernels):
    _, model, processor = saved("gemma3")
    pixels = {"pixel_values": oracle_inputs(processor, *QUESTIONS[2])["pixel_values"]}

    def tower_of(model, dtype, threads=1):
        options = NativeOptions(kernels=kernels, threads=threads)
        return Tower(model.config, model.state_dict(), dtype, "cpu", options)

    def distance(tower, model):
        exact = tower_of(model, torch.float32).features(pixels).vectors
        return abs(tower.features(pixels).vectors - exact).mean() / abs(exact).mean()

    tower, second = tower_of(model, torch.bfloat16), tiny.nudged(model)
    with mock.patch.object(SiglipEncoderLayer, "forward", side_effect=AssertionError):
        threaded = tower_of(model, torch.bfloat16, threads=3)
        assert (tower.features(pixels).vectors == threaded.features(pixels).vectors).all()
    assert distance(tower, model) < 0.03 < distance(tower, second)
    tower.update(second.state_dict())
    assert distance(tower, second) < 0.03


def test_closing_ends_the_threads_of_a_compiled_tower(saved):
    gc.disable()
    try:
        with load_engine(saved("gemma3")[0], "native", dtype="bfloat16", threads=20) as engine:
            one(engine, REQUESTS[2], **GREEDY)
            running = psutil.Process().num_threads()
        wait_until(lambda: psutil.Process().num_threads() <= running - 2 * 19)  # the decoder has as many
    finally:
        gc.enable()


def test_qwen2_5_vl_as_it_is_published(tmp_path, alone):
    save_family(tmp_path, "qwen2_5_vl")
    assert {"model.embed_tokens.weight", "visual.merger.ln_q.weight"} <= {*load_file(tmp_path / "model.safetensors")}
    config = json.loads((tmp_path / "config.json").read_text())
    flat = config.pop("text_config") | config
    rope = flat.pop("rope_parameters")
    flat |= {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}, "rope_theta": 30.0}
    (tmp_path / "config.json").write_text(json.dumps(flat | {"sliding_window": 32768, "vision_token_id": 7}))
    with load_engine(tmp_path, "native") as engine:
        response = one(engine, REQUESTS[2], **GREEDY)
        assert bits(response) == bits(alone("qwen2_5_vl")[2])

        ids = response.prompt_token_ids
        ids.insert(ids.index(config["image_token_id"]) + 1, 5)
        with pytest.raises(BatchError, match="other tokens among those of one image"):
            one(engine, InferRequest(prompt_token_ids=ids, images=[TALL, WIDE]), **GREEDY)


def test_a_checkpoint_whose_tower_was_stripped_takes_text(tmp_path):
    save_family(tmp_path, "qwen3_5_moe")
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if "visual." not in name}, path)
    with load_engine(tmp_path, "native") as engine:
        assert one(engine, "Hello", **GREEDY).choices[0].token_ids
        with pytest.raises(UnsupportedError, match="no vision tower"):
            one(engine, REQUESTS[2], **GREEDY)


def test_an_image_text_model_embeds_text(saved, tmp_path):
    model = saved("qwen3_vl")[1]
    with load_engine(
        save_embedder(tmp_path, model, {"pooling_mode_lasttoken": True}, normalize=False), "native"
    ) as engine:
        (actual,) = engine.embed(["good"])
    with torch.no_grad():
        expected = model.model(torch.tensor([framing_tokenizer()("good").input_ids])).last_hidden_state[0, -1]
    torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-3, rtol=0)
