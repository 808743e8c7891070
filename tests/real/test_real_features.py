"""Scoring, constraints, images and an encoder-decoder on real checkpoints."""

import jsonschema
import pytest
import torch
import transformers
from checks import one, token_ids
from schemas import SCHEMAS
from seeing import asking, assert_like_transformers, drawn, oracle_inputs
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from framework import InferRequest, InvalidRequestError, load_engine

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def small():
    with load_engine(SMALL, "native", dtype="float32") as engine:
        yield engine


def test_scores_equal_transformers(small):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    pairs = [("I like basket", "ball"), ("The capital of France is ", "Paris."), ("", "Bees make honey 🐝")]
    for (context, continuation), score in zip(pairs, small.score(pairs), strict=True):
        whole, count = [1] * (not context) + small.tokenize(context + continuation), len(score.tokens)
        with torch.no_grad():
            rows = model(torch.tensor([whole])).logits[0, -count - 1 : -1].log_softmax(-1)
        expected = rows.gather(1, torch.tensor(whole[-count:])[:, None])[:, 0].tolist()
        assert [token.logprob for token in score.tokens] == pytest.approx(expected, abs=1e-3)


def test_two_hundred_samples_fit_their_schemas(small):
    configs = [{"json_schema": schema, "seed": 0, "n": 10, "max_tokens": 128} for schema in SCHEMAS]
    responses = small.infer(["Give an example, as JSON."] * len(SCHEMAS), configs)
    ended = [
        (one.config.json_schema, each) for one in responses for each in one.choices if each.finish_reason == "stop"
    ]
    assert len(ended) == 200
    for schema, choice in ended:
        jsonschema.validate(choice.message.parsed, schema, format_checker=jsonschema.FormatChecker(["uuid"]))


def test_a_closing_tag_of_three_tokens_and_a_template_without_tools(small):
    messages = [{"role": "user", "content": "What is 6 times 7?"}, {"role": "assistant", "content": "<think>"}]
    request = InferRequest(messages, continue_final_message=True)
    message = one(small, request, thinking_token_budget=4, regex=r"\d\d", temperature=0).choices[0].message
    assert message.reasoning_content and message.content.isdigit() and len(small.tokenize("</think>")) == 3
    with pytest.raises(InvalidRequestError, match="ignores tools"):
        small.submit(InferRequest(messages[:1], tools=[{"name": "multiply"}]))


def test_smolvlm_gives_transformers_text():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    # Not through AutoProcessor, which needs torchvision on the oldest transformers.
    one_tile = Idefics3ImageProcessorPil.from_pretrained(name, size={"longest_edge": 512})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    processor = transformers.Idefics3Processor(one_tile, tokenizer, 64, tokenizer.chat_template)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    messages, images = asking(
        drawn("red", (256, 256)), drawn("blue", (200, 300), "rectangle"), "What shapes are these?"
    )
    with load_engine(name, "native", dtype="float32", tokenizer=processor) as engine:
        response = one(engine, InferRequest(messages, images=images), temperature=0, max_tokens=8, logprobs=True)
    assert_like_transformers(model, oracle_inputs(processor, messages, images), response)


def test_flan_t5_gives_transformers_text():
    name, prompt = "google/flan-t5-small", "Translate to German: The house is wonderful."
    with load_engine(name) as engine:
        response = one(engine, prompt, temperature=0)
        free, held = engine.infer(
            ["Is ice cold? yes or no"] * 2, [{"temperature": 0, "choices": each} for each in (None, ["yes", "no"])]
        )
        assert token_ids(held) == token_ids(free)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    written = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=30
    )
    assert token_ids(response) == written[:, 1:].tolist()
    assert response.text == tokenizer.decode(written[0], skip_special_tokens=True)
