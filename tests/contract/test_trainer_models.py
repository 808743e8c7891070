"""Models as trainers hold them: with PEFT's layers, wrapped, compiled or sharded."""

import copy
import weakref

import peft
import pytest
import tiny
import torch
from checks import assert_greedy_like, bits, ids, one
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from framework import InferRequest, InvalidRequestError, UnsupportedError, load_engine
from framework.training import adapter_weights, named_weights

PROMPT = ids(tiny.random_ids(24))
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": True}


def with_lora(model, **settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return tiny.nudged(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)).eval())


@pytest.fixture(scope="module")
def own(folder, backend):
    with load_engine(folder, backend) as engine:
        yield engine


@pytest.fixture(scope="module")
def native(folder):
    with load_engine(folder, "native") as engine:
        yield engine


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_dora": True}, {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]}],
    ids=["lora", "dora", "embedding"],
)
def test_a_peft_model_is_merged_as_it_is_read_and_left_as_it_was(own, model, settings):
    adapted = with_lora(model, **settings)
    before = copy.deepcopy(adapted.state_dict())
    own.update_weights(torch.nn.DataParallel(adapted))
    assert_greedy_like(adapted, one(own, PROMPT, **GREEDY))
    assert all(torch.equal(each, before[name]) for name, each in adapted.state_dict().items())
    with adapted.disable_adapter():
        own.update_weights(adapted)
        assert_greedy_like(adapted, one(own, PROMPT, **GREEDY))


def test_native_loads_a_peft_model_whose_weights_are_transposed():
    adapted = with_lora(tiny.random_model("gpt2"), fan_in_fan_out=True)
    with load_engine(adapted, "native", tokenizer=tiny.byte_tokenizer()) as engine:
        assert_greedy_like(adapted, one(engine, PROMPT, **GREEDY))


def test_an_adapter_that_cannot_be_merged_changes_nothing(own, model):
    before = one(own, PROMPT, **GREEDY)
    for config in (peft.IA3Config(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)):
        with pytest.raises(UnsupportedError, match="transformers backend"):
            own.update_weights(peft.get_peft_model(tiny.nudged(model, 5), config))
    after = one(own, PROMPT, **GREEDY)
    assert (bits(after), after.weight_version) == (bits(before), before.weight_version)


def test_a_generator_is_staged_and_one_that_breaks_off_changes_nothing(own, model):
    trained, alive = tiny.nudged(model, 3), weakref.WeakSet()

    def gathered(count=None):
        for number, (name, tensor) in enumerate(named_weights(trained)):
            assert len(alive) <= 2
            if number == count:
                raise ConnectionError
            alive.add(whole := tensor.clone())
            yield name, whole

    before = one(own, PROMPT, **GREEDY)
    with pytest.raises(ConnectionError):
        own.update_weights(gathered(5))
    assert bits(one(own, PROMPT, **GREEDY)) == bits(before)
    alive.clear()
    own.update_weights(gathered())
    assert_greedy_like(trained, one(own, PROMPT, **GREEDY))


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def test_a_sharded_model_with_checkpointed_layers_equals_the_plain_one(own, native, model, mesh):
    plain = with_lora(model)
    sharded = copy.deepcopy(plain)
    layers = sharded.get_base_model().model.layers
    for index, layer in enumerate(layers):
        layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    answers = []
    for each in (sharded, model, plain):
        own.update_weights(each)
        answers.append(bits(one(own, PROMPT, **GREEDY)))
    assert answers[0] == answers[2] != answers[1]
    with load_engine(sharded, "native", tokenizer=tiny.byte_tokenizer()) as loaded:
        assert_greedy_like(plain, one(loaded, PROMPT, **GREEDY))
    native.load_adapter("sharded", sharded)
    native.load_adapter("plain", plain)
    assert native.adapters["sharded"] == native.adapters["plain"]


def test_an_adapter_in_memory_equals_its_folder(native, model, tmp_path):
    adapted = tiny.random_adapter(tmp_path, model, use_rslora=True, rank_pattern={"q_proj": 2})
    config = adapted.peft_config["default"]
    native.load_adapter("folder", tmp_path)
    settings, tensors = adapter_weights(adapted)
    for source, given in [
        (adapted, None),
        (adapted.state_dict(), config),
        (peft.get_peft_model_state_dict(adapted), config),
        (tensors, settings),
    ]:
        native.load_adapter("memory", source, config=given)
        assert native.adapters["memory"] == native.adapters["folder"]
    request = InferRequest(prompt_token_ids=PROMPT.prompt_token_ids, adapter="memory")
    assert_greedy_like(adapted, one(native, request, **GREEDY))

    for source, error, message in [
        (tensors, InvalidRequestError, "config="),
        (model, InvalidRequestError, "no PEFT adapter"),
        (with_lora(model, modules_to_save=["lm_head"]), UnsupportedError, "modules_to_save"),
    ]:
        with pytest.raises(error, match=message):
            native.load_adapter("memory", source)
    assert native.adapters["memory"] == native.adapters["folder"]
