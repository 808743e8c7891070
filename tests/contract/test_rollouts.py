"""Rollouts that stay in ids, and padded batches."""

import pytest
import torch
from checks import ids, one
from seeing import asking, drawn, save_seeing_model

from framework import InferRequest, InvalidRequestError, load_engine
from framework.training import Rollout, pad_batch

CONFIG = {"seed": 1, "max_tokens": 6, "logprobs": True}
TOOLS = [{"name": "wait", "parameters": {"type": "object", "properties": {"unit": {"enum": ["days"]}}}}]
CALLING = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}: <tool_call>]{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def reply(engine, rollout, **config):
    rollout.add(response := one(engine, rollout.request, **CONFIG | config))
    return response.choices[0]


def written(rollout, by_model=True):
    return [token for token, mask in zip(rollout.token_ids, rollout.mask, strict=True) if mask == by_model]


def assert_logprobs_are_the_models(model, batch):
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        logits = model(batch.input_ids, attention_mask=batch.attention_mask, position_ids=positions).logits[:, :-1]
    expected = logits.log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0] * batch.completion_mask[:, 1:]
    torch.testing.assert_close(batch.logprobs[:, 1:], expected, atol=1e-3, rtol=0)


def test_earlier_turns_keep_the_ids_that_the_model_drew(engine, model):
    letters = [engine.tokenize(each)[0] for each in "good"]
    assert engine.tokenize("good") != letters

    def spell(output, logits):
        return torch.full_like(logits, -torch.inf).index_fill(0, torch.tensor([*letters, 1][len(output)]), 0)

    rollout = Rollout(engine, "Hi")
    turns = [reply(engine, rollout, logits_processors=[spell])]
    rollout.append("Say </s> again")
    turns.append(reply(engine, rollout, ignore_eos=True, logit_bias={1: -100}))
    rollout.append([{"role": "user", "content": "More"}])
    turns.append(reply(engine, rollout))

    assert turns[0].token_ids == [*letters, 1] and written(rollout) == [t for each in turns for t in each.token_ids]
    assert engine.detokenize(given := written(rollout, by_model=False)) == (
        "[Be kind.]<|turn|>user: Hi</s><|turn|>assistant:"
        "<|turn|>user: Say </s> again</s><|turn|>assistant:"
        "</s><|turn|>user: More</s><|turn|>assistant:"
    )
    assert given.count(1) == 4  # the user's own is text
    assert [each["role"] for each in rollout.messages] == ["user", "assistant"] * 3
    assert_logprobs_are_the_models(model, pad_batch([rollout, one(engine, "Hi", **CONFIG)]))


def test_tool_calls_are_read_in_every_turn(folder):
    request = InferRequest([{"role": "user", "content": "Hi"}], tools=TOOLS, tool_choice="required")
    request.parallel_tool_calls = False
    with load_engine(folder, "native", chat_template=CALLING) as engine:
        rollout = Rollout(engine, request)
        for _ in range(2):
            (call,) = reply(engine, rollout, max_tokens=120).message.tool_calls
            length = len(rollout.token_ids)
            rollout.append({"role": "tool", "tool_call_id": call.id, "content": "done"})
            assert call.function.name == "wait"
            assert (
                engine.detokenize(rollout.token_ids[length - 1 :]) == "</s>\n<|turn|>tool: done</s>\n<|turn|>assistant:"
            )


def test_images_come_in_any_turn(tmp_path):
    save_seeing_model(tmp_path, "llava")
    (first, red), (second, blue) = asking(drawn("red"), "What?"), asking(drawn("blue"), "And this?")
    with load_engine(tmp_path, "native") as engine:
        rollout = Rollout(engine, InferRequest(first, images=red))
        reply(engine, rollout, choices=["red"])
        rollout.append(
            {"role": "user", "content": [{"type": "image", "image": blue[0]}, {"type": "text", "text": "And this?"}]}
        )
        whole = InferRequest([*first, rollout.messages[1], *second], images=red + blue)
        text = engine.detokenize(engine.tokenize(whole))
        assert engine.detokenize(rollout.token_ids) == text.replace("assistant: red", "assistant:red</s>")
        assert rollout.request.images == whole.images and reply(engine, rollout).token_ids


def test_a_raw_rollout_takes_text_or_ids_and_turns_must_alternate(engine):
    rollout = Rollout(engine, InferRequest(prompt="Hi"))
    with pytest.raises(InvalidRequestError, match="model's turn"):
        rollout.append("early")
    with pytest.raises(InvalidRequestError, match="another prompt"):
        rollout.add(one(engine, "Other", **CONFIG))
    for sequel in (" night", [7, 8]):
        reply(engine, rollout)
        with pytest.raises(InvalidRequestError, match="just replied"):
            _ = rollout.request
        rollout.append(sequel)
    assert written(rollout, by_model=False) == [*engine.tokenize("Hi"), *engine.tokenize(" night"), 7, 8]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_has_a_row_for_each_choice(engine, model, side):
    masked = CONFIG | {"top_k": 3, "return_sampling_mask": True, "ignore_eos": True}
    responses = engine.infer([ids([5, 6, 7, 8]), ids([9])], [masked | {"n": 2}, masked | {"max_tokens": 2, "top_k": 2}])
    batch, short = pad_batch(responses, pad_token_id=2, padding_side=side), responses[1].choices[0]
    own = slice(0, 3) if side == "right" else slice(7, 10)
    assert batch.input_ids.shape == (3, 10) and batch.input_ids[2, own].tolist() == [9, *short.token_ids]
    assert (batch.input_ids[batch.attention_mask == 0] == 2).all() and batch.attention_mask.sum(1).tolist() == [
        10,
        10,
        3,
    ]
    assert batch.completion_mask[2, own].tolist() == [0, 1, 1] and torch.equal(
        batch.weight_versions, batch.completion_mask - 1
    )
    assert batch.sampling_mask[2, own].tolist() == [[-1] * 3, *([*each, -1] for each in short.sampling_mask)]
    assert_logprobs_are_the_models(model, batch)
    plain = pad_batch([*responses, one(engine, "Hi", max_tokens=1)])
    assert plain.logprobs is None and plain.sampling_mask is None
