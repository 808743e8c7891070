import pytest
import tiny
from checks import assert_greedy_like, ids

from framework import InvalidRequestError, load_engine

PROMPTS = [ids(tiny.random_ids(length)) for length in (3, 9)]
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": True, "ignore_eos": True}
PLACES = {"model.embed_tokens": "disk", "model.layers.0": "cpu", "model.layers.1": "disk"}
PLACES |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}


def test_a_model_that_is_partly_offloaded_answers_and_refuses_weights_that_would_be_lost(folder, model):
    with load_engine(folder, device_map=PLACES) as engine:
        assert (engine.info.backend, engine.info.device) == ("transformers", "cpu")
        with pytest.raises(InvalidRequestError, match="offloaded"):
            engine.update_weights(tiny.nudged(model))
        for response in engine.infer(PROMPTS, GREEDY):
            assert_greedy_like(model, response)


def test_info_has_the_fields_of_natives(folder):
    with load_engine(folder, "transformers", device_map="auto") as engine, load_engine(folder, "native") as native:
        assert engine.info.model_dump().keys() == native.info.model_dump().keys()
        assert (engine.info.tensor_parallel_size, engine.info.quantization) == (1, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cpu"}, "not both"), ({"device_map": "wide"}, "device_map"), ({"device_map": {"": 99}}, "cuda:99")],
)
def test_a_bad_device_map(folder, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        load_engine(folder, "transformers", **{"device_map": "auto"} | options)


def test_a_model_in_memory_is_not_moved(model):
    with pytest.raises(InvalidRequestError, match="in memory"):
        load_engine(model, "transformers", tokenizer=tiny.byte_tokenizer(), device_map="auto")
