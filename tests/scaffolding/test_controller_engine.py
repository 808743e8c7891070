"""Controllers on real engines, and as one."""

import json
import math
import pickle

import pytest
import seeing
import tiny
import torch
import transformers
from checks import wait_until

from framework import InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework_scaffolding import BestOfN, MajorityVote, RewardModel, ScaffoldingLlm

SHORT = {"seed": 5, "max_tokens": 10}


@pytest.fixture(scope="module")
def native(folder):
    with load_engine(folder, "native", threads=1) as engine:
        yield engine


def without_details(response):
    return [choice.model_dump(exclude={"details"}) for choice in response.choices]


@pytest.mark.parametrize(
    "config",
    [{"top_logprobs": 2, "prompt_logprobs": 1}, {"num_beams": 2}, {"regex": "[ab]{3}"}, {"max_tokens": 0}],
    ids="-".join,
)
def test_the_plain_controller_answers_as_its_engine_does(native, config):
    with ScaffoldingLlm("plain", native) as llm:
        ours, theirs = (each.infer(["Hi"], SHORT | config)[0] for each in (llm, native))
    assert without_details(ours) == without_details(theirs)
    assert (ours.config, ours.prompt_token_ids) == (theirs.config, theirs.prompt_token_ids)
    assert (ours.prompt_logprobs, ours.usage.total_tokens) == (theirs.prompt_logprobs, theirs.usage.total_tokens)


def test_it_is_a_whole_engine(folder, backend):
    inner = {"inner_backend": backend, "inner_options": {"chat_template": "{{ messages[0].content }}!"}}
    with load_engine(folder, "controller", controller="best-of-n:n=3", **inner) as engine:
        assert (engine.info.backend, engine.info.inner_backend) == ("controller", backend)
        assert (engine.info.controller, engine.info.controller_arguments["n"]) == ("best-of-n", 3)
        config = {"n": 2, "max_tokens": 6, "ignore_eos": True}
        (response,) = engine.infer(["Hi"], config)
        assert engine.detokenize(response.prompt_token_ids) == "Hi!"
        assert response.usage.completion_tokens == 2 * 3 * 6
        assert response.choices[0].token_ids != response.choices[1].token_ids
        chunks = sorted(engine.submit("Hi", response.config), key=lambda chunk: chunk.choices[0].index)
        assert [chunk.text for chunk in chunks] == [choice.message.content for choice in response.choices]
        assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [response.usage.total_tokens]
        assert len(engine.score([("good", " night")])[0].tokens) == 1
        assert len(json.loads(response.model_dump_json())["choices"][0]["details"]["scores"]) == 3
        assert pickle.loads(pickle.dumps(response)).choices == response.choices
        with pytest.raises(InvalidRequestError, match="no room"):
            engine.submit("x" * 600)

        handle = engine.submit("Hi", {"ignore_eos": True})
        wait_until(lambda: engine.stats().running or handle.finished)
        handle.cancel()
        wait_until(lambda: engine.stats().used_blocks == engine.stats().controllers == 0)


@pytest.mark.parametrize(
    "spec",
    [
        "majority-vote:n=6,pattern=[a-c],early_stop=true,score=likelihood",
        "confidence-vote:n=6,warmup=2,window=3,pattern=[a-z]",
        "step-beam-search:n=2,separator=e",
    ],
)
def test_on_native_a_whole_run_repeats_in_any_batch(native, spec):
    def facts(response):
        return response.choices, response.task_collections["tokens"], response.task_collections["trace"]

    prompts, config = ["Hi", "Name a river.", "good night"], SHORT | {"max_tokens": 24}
    with ScaffoldingLlm(spec, native) as llm, ScaffoldingLlm(spec, native, max_parallel_requests=1) as in_turn:
        together, alone = (
            llm.generate(prompts, config, use_tqdm=False),
            in_turn.generate(prompts, config, use_tqdm=False),
        )
    assert [facts(each) for each in together] == [facts(each) for each in alone]


def test_a_vote_computes_its_prompt_once(native):
    prompt = InferRequest(prompt_token_ids=tiny.random_ids(16 * 6 + 1, seed=9))
    with ScaffoldingLlm(MajorityVote(n=16), native) as llm:
        usage = llm.generate(prompt, SHORT).usage
    # Each other sample runs the prompt's last token, whose logits it draws from.
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens == 97 + 15


def test_text_from_any_sampler_can_be_rated_by_likelihood(native):
    def fixed(request, config):
        yield []
        return "good night"

    with ScaffoldingLlm(BestOfN(n=1, sampler=fixed), native) as llm:
        response = llm.generate("Hi")
    (score,) = native.score([([{"role": "user", "content": "Hi"}], "good night")])
    assert response.outputs[0].details["scores"] == pytest.approx([math.exp(score.logprob / len(score.tokens))])
    assert response.usage.total_tokens == len(response.prompt_token_ids) + len(score.tokens)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, model):
    config = transformers.AutoConfig.for_model(**model.config.to_dict() | {"id2label": {0: "good", 1: "bad"}})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        made = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    return made, tiny.save(tmp_path_factory.mktemp("classifier"), made)


def test_a_reward_model_named_in_a_spec_scores_as_transformers_does(native, classifier):
    made, path = classifier
    with ScaffoldingLlm(f'best-of-n:reward_model={path},reward_options={{"label": "good"}}', native) as llm:
        response = llm.generate("Hi", SHORT)
    texts = [step.result.text for step in response.task_collections["trace"] if step.task.role == "generation"]
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in texts]
    inputs = [tiny.byte_tokenizer().apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in chats]
    with torch.inference_mode():
        expected = [float(made(ids).logits.softmax(1)[0, 0]) for ids in inputs]
    assert response.outputs[0].details["scores"] == pytest.approx(expected, abs=1e-6)
    assert response.text == texts[expected.index(max(expected))]
    assert response.usage.prompt_tokens == 4 * len(response.prompt_token_ids) + sum(ids.numel() for ids in inputs)


def test_an_answer_writes_no_turn_for_the_reward_model(classifier):
    reward, question = RewardModel(classifier[1]), InferRequest([{"role": "user", "content": "Hi"}])
    assert reward.measure(question, "a</s>")[1] == reward.measure(question, "a")[1] + len("</s>")


def test_a_reward_model_cuts_nothing_unasked_and_must_be_a_classifier(native, classifier, folder):
    with pytest.raises(InvalidRequestError, match="reads 512"):
        RewardModel(classifier[1])("Hi", "x" * 600)
    assert 0 < RewardModel(classifier[1], truncate=True)("Hi", "x" * 600) < 1
    with pytest.raises(LoadError, match="not a sequence classifier"):
        ScaffoldingLlm(BestOfN(reward_model=str(folder)), native)


def likelihoods(engine, request, **config):
    with ScaffoldingLlm(BestOfN(n=2), engine) as llm:
        return llm.generate(request, SHORT | config).outputs[0].details["scores"]


def test_a_sample_is_rescored_with_its_adapter(native, model, tmp_path):
    tiny.random_adapter(tmp_path, model)
    native.load_adapter("tuned", tmp_path)
    request = InferRequest(prompt="good", adapter="tuned")
    assert likelihoods(native, request, logprobs_mode="tempered") == pytest.approx(likelihoods(native, request))


def test_whatever_rates_an_answer_sees_its_images_or_refuses(tmp_path):
    seeing.save_seeing_model(tmp_path / "seeing", "llava")
    messages, images = seeing.asking(seeing.drawn("red"), "What is it?")
    request = InferRequest(messages, images=images)
    with load_engine(tmp_path / "seeing", threads=1) as engine:
        assert likelihoods(engine, request, logprobs_mode="tempered") == pytest.approx(likelihoods(engine, request))
        with ScaffoldingLlm(BestOfN(n=1, score="judge"), engine) as llm:
            asked = llm.generate(request, SHORT).task_collections["trace"][-1].task.request
        assert asked.images == request.images and "Question:\nWhat is it?\n" in asked.messages[0]["content"]
        config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=512)
        reward = RewardModel(tiny.save(tmp_path / "reward", transformers.BertForSequenceClassification(config)))
        with pytest.raises(UnsupportedError, match="reads no images"):
            reward(request, "A ball.")
