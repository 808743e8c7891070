"""What can be checked with no vLLM installed: the hint, new weights, and the server's client on a scripted reply."""

import dataclasses
import enum
import importlib.machinery
import sys
import types

import pytest
import tiny
import torch
import transformers
from checks import ids, one
from mock_vllm import RAW, MockVLLM

from framework import InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.backend import Checkpoint, LocalOptions
from framework_vllm.weights import stage_weights


@pytest.fixture
def server(folder):
    with MockVLLM(folder) as server:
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
    assert [each and (each.logprob, each.rank) for each in response.prompt_logprobs] == [None, (-4, 9)]


@pytest.mark.parametrize("values", [(0.0, -9999.0), (12.0, 9.0)], ids=["processed", "logits"])
def test_logprobs_that_are_not_raw_are_refused(server, values):
    server.first_row = dict(zip(RAW, values, strict=True))
    with load_engine("served", "vllm", base_url=server.url) as engine, pytest.raises(UnsupportedError, match="raw"):
        engine.submit("Hi", {"logprobs": True}).result()


def test_a_constraint_and_an_adapter_are_sent_as_vllm_takes_them(server):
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


def install(monkeypatch, version):
    """A stand-in for the few names of vLLM's that the backend uses. It records requests, and writes `a` and EOS."""
    space, asked = types.SimpleNamespace, []

    class AsyncLLM:
        model_config = space(dtype="float32", max_model_len=64, max_logprobs=20, logprobs_mode="raw_logprobs")
        model_config.skip_tokenizer_init, model_config.get_vocab_size = False, lambda: tiny.VOCAB
        vllm_config = space(lora_config=None, device_config=space(device_type="cpu"))
        from_engine_args = classmethod(lambda cls, _: cls())

        def shutdown(self):
            pass

        async def generate(self, prompt, parameters, request_id, lora_request):
            asked.append((prompt, parameters))
            scored = [None, *({key: space(logprob=-4.0, rank=9)} for key in prompt.ids[1:])]
            for token_id, finish in ((7, None), (tiny.EOS, "stop")):
                output = space(token_ids=[token_id], finish_reason=finish)
                yield space(outputs=[output], num_cached_tokens=0, prompt_logprobs=None if finish else scored)

    @dataclasses.dataclass(init=False)
    class AsyncEngineArgs(space):
        pass

    kinds = enum.Enum("RequestOutputKind", "DELTA")
    modules = {
        "vllm": {
            "__version__": version,
            "AsyncEngineArgs": AsyncEngineArgs,
            "config": space(StructuredOutputsConfig=space),
        },
        "vllm.config": {},
        "vllm.platforms": {"current_platform": space(device_type="cpu")},
        "vllm.exceptions": {"VLLMClientError": ValueError},
        "vllm.inputs": {"tokens_input": lambda ids, cache_salt: space(ids=ids, cache_salt=cache_salt)},
        "vllm.sampling_params": {"RequestOutputKind": kinds, "SamplingParams": space, "StructuredOutputsParams": space},
        "vllm.v1.engine.async_llm": {"AsyncLLM": AsyncLLM},
        "vllm.v1.engine.exceptions": {"EngineDeadError": OSError},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, space(__spec__=importlib.machinery.ModuleSpec(name, None), **members))
    return asked


def test_an_old_vllm_is_refused(folder, monkeypatch):
    install(monkeypatch, "0.11.2")
    with pytest.raises(LoadError, match=r"needs vLLM 0\.32 or later, not 0\.11\.2"):
        load_engine(folder, "vllm")


@pytest.mark.parametrize(("version", "warns"), [("0.36.0+cu130", False), ("1.0.0", True), ("0.1.dev9+gabc", True)])
def test_in_process_a_salt_goes_in_and_ranks_come_out(folder, monkeypatch, caplog, version, warns):
    asked = install(monkeypatch, version)
    with load_engine(folder, "vllm") as engine:
        response = one(engine, InferRequest(prompt_token_ids=[5, 6], cache_salt="me"), prompt_logprobs=0)
    assert (response.choices[0].token_ids, response.prompt_logprobs[1].rank) == ([7, tiny.EOS], 9)
    assert asked[0][0].cache_salt and ("was written for vLLM" in caplog.text) == warns
