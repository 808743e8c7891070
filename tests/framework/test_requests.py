import pickle

import numpy as np
import pytest
import torch

from framework import BatchError, ChatMessage, InferRequest, InvalidRequestError, RequestConfig


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 1}, "unknown field 'temprature'; did you mean 'temperature'"),
        ({"temperature": -1}, "temperature: input should be greater"),
        ({"temperature": float("nan")}, "temperature"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"top_p": 0}, "top_p"),
        ({"n": 1025}, "n: .*1024"),
        ({"top_logprobs": 257}, "top_logprobs: .*256"),
        ({"stop": ["x"] * 65}, "stop: .*64"),
        ({"stop": ""}, "stop.0"),
        ({"logit_bias": {1: float("inf")}}, "logit_bias"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens .* above max_tokens"),
    ],
)
def test_a_bad_config_is_named_in_one_line(fields, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        RequestConfig(**fields)
    assert isinstance(caught.value, ValueError)
    assert "\n" not in str(caught.value)


def test_assignment_is_checked_too():
    config = RequestConfig()
    config.stop = "END"
    assert config.stop == ["END"]
    with pytest.raises(InvalidRequestError, match="did you mean 'max_tokens'"):
        config.max_token = 3
    config.max_tokens = 5
    with pytest.raises(InvalidRequestError, match="above max_tokens"):
        config.min_tokens = 9
    assert config.min_tokens == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "exactly one"),
        ({"messages": []}, "at least 1"),
        ({"messages": ["hello"]}, "a message is a dict"),
        ({"messages": [{"role": "user"}]}, "no content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "only text and image parts"),
        ({"prompt": "a", "continue_final_message": True}, "only to messages"),
        ({"prompt_token_ids": [1.5]}, "valid integer"),
    ],
)
def test_a_bad_request_is_named(fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        InferRequest(**fields)


def test_the_forms_people_pass():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    request = InferRequest([{"role": "user", "content": parts}, ChatMessage(content="c")])
    assert request.messages == [{"role": "user", "content": "a\nb"}, {"role": "assistant", "content": "c"}]
    for array in (np.array([4, 5]), torch.tensor([4, 5]), (4, 5)):
        assert InferRequest(prompt_token_ids=array).prompt_token_ids == [4, 5]
    assert RequestConfig(logit_bias={"7": 1}, stop=None, n=None) == RequestConfig(logit_bias={7: 1.0})


def test_a_batch_error_crosses_processes_with_its_results():
    assert pickle.loads(pickle.dumps(BatchError("failed", [1, 2]))).results == [1, 2]
