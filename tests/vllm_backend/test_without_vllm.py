"""What can be checked with no vLLM installed: the hint, new weights, and the server's dialect on a scripted reply."""

import sys

import pytest
import tiny
import torch
import transformers
from checks import ids, one
from mock_server import MockServer

from framework import InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.backend import Checkpoint, LocalOptions
from framework_vllm.weights import stage_weights

RAW = {"token_id:7": -1.0, "token_id:8": -2.0}


class ScriptedVLLM(MockServer):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.first_row = str(folder), RAW

    def route_v1_models(self, _):
        return {"data": [{"id": "served", "owned_by": "vllm", "root": self.folder, "max_model_len": 64}]}

    def route_v1_completions(self, body):
        rows = [self.first_row, {"token_id:1": -3.0, "token_id:9": -0.5}]
        scored = [None, *({str(key): {"logprob": -4.0, "rank": 9}} for key in body["prompt"][1:])]
        choice = {"text": "", "token_ids": [7, tiny.EOS], "logprobs": {"top_logprobs": rows}, "finish_reason": "stop"}
        return {"choices": [choice | {"prompt_token_ids": body["prompt"], "prompt_logprobs": scored}]}


@pytest.fixture
def server(folder):
    with ScriptedVLLM(folder) as server:
        yield server


def test_the_install_hint(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(LoadError, match=r"pip install vllm.*base_url"):
        load_engine(folder, "vllm")


@pytest.mark.parametrize("backend", ["vllm", "openai"])
def test_ids_go_in_and_out_and_every_default_is_sent(server, backend):
    with load_engine("served", backend, base_url=server.url) as engine:
        response = one(engine, ids([5, 6]), top_logprobs=1, prompt_logprobs=0, seed=-1)
        with pytest.raises(UnsupportedError, match="VLLM_SERVER_DEV_MODE"):
            engine.flush_cache()
    body = server.bodies("/v1/completions")[-1]
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "max_tokens": 62}
    assert neutral.items() <= body.items() and body["prompt"] == [5, 6] and body["seed"] >= 0  # -1 means none
    entries = response.choices[0].logprobs.content
    assert [(each.token_id, each.logprob, each.top_logprobs[0].token_id) for each in entries] == [
        (7, -1, 7),
        (1, -3, 9),
    ]
    assert [each and each.logprob for each in response.prompt_logprobs] == [None, -4]


@pytest.mark.parametrize("values", [(0.0, -9999.0), (12.0, 9.0)], ids=["processed", "logits"])
def test_logprobs_that_are_not_raw_are_refused(server, values):
    server.first_row = dict(zip(RAW, values, strict=True))
    with load_engine("served", "vllm", base_url=server.url) as engine, pytest.raises(UnsupportedError, match="raw"):
        engine.submit("Hi", {"logprobs": True}).result()


def test_a_constraint_and_an_adapter_are_worded_as_vllm_takes_them(server):
    with load_engine("served", "vllm", base_url=server.url) as engine:
        one(engine, InferRequest(prompt="Hi", adapter="poet"), choices=[engine.detokenize([7])])
        with pytest.raises(UnsupportedError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            engine.load_adapter("poet", "/adapters/poet")
        body = server.bodies("/v1/completions")[-1]
        assert (body["model"], body["structured_outputs"]) == ("poet", {"choice": [engine.detokenize([7])]})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_new_weights_reach_a_folder_whole_or_not_at_all(tmp_path, family):
    old = tiny.random_model(family)
    new, options = tiny.nudged(old), LocalOptions()
    original, weights = Checkpoint(tiny.save(tmp_path / "old", old), options), new.state_dict()
    buffers = {}  # as a generator that gathers a sharded model has
    gathered = ((name, buffers.setdefault(each.shape, each.clone()).copy_(each)) for name, each in weights.items())
    for given in (
        new,
        torch.nn.DataParallel(new),
        weights,
        new.named_parameters(),
        gathered,
        tiny.save(tmp_path / "new", new),
    ):
        with stage_weights(given, original, options) as folder:
            torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), weights)
    first = next(iter(weights))
    bad = {"is missing": list(weights.items())[1:], "shape": weights | {first: torch.ones(1)}, "a state dict": 7}
    for message, given in (bad | {"no weight named": weights | {"extra": torch.ones(1)}}).items():
        with pytest.raises(InvalidRequestError, match=message):
            stage_weights(given, original, options)
