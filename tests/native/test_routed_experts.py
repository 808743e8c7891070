import pytest
import tiny
import torch
from checks import ids, one

from framework import UnsupportedError, load_engine

PROMPT = tiny.random_ids(6) * 4
CONFIG = {"seed": 1, "max_tokens": 8, "return_routed_experts": True}


def transformers_routes(model, token_ids):
    with torch.no_grad():
        scores = model(torch.tensor([token_ids[:-1]]), output_router_logits=True).router_logits
    return torch.stack(scores, 1).topk(model.config.num_experts_per_tok).indices.tolist()


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_every_position_has_transformers_experts(kernels):
    model, options = tiny.distinctive_model("qwen3_moe"), {"kernels": kernels, "max_num_batched_tokens": 10}
    configs = [
        CONFIG | {"n": 2},
        CONFIG | {"regex": "[a-z] good night [0-9]", "prompt_logprobs": 0, "prompt_logprobs_start": 20},
        CONFIG | {"max_tokens": 0},
    ]
    with load_engine(model, "native", tokenizer=tiny.byte_tokenizer(), **options) as engine:
        plain = one(engine, ids(PROMPT), **configs[1] | {"return_routed_experts": False})  # it fills the prefix cache
        other, *responses = engine.infer([ids(PROMPT[3:]), *[ids(PROMPT)] * 3], [{"max_tokens": 9}, *configs])
        streamed = [row for chunk in engine.submit(ids(PROMPT), configs[1]) for row in chunk.choices[0].routed_experts]
    for choice in (choice for each in responses for choice in each.choices):
        assert choice.routed_experts == transformers_routes(model, PROMPT + choice.token_ids)
    assert streamed == responses[1].choices[0].routed_experts and other.choices[0].routed_experts is None
    assert [each and each.token_id for each in responses[1].prompt_logprobs] == [None] * 20 + PROMPT[20:]
    assert responses[0].prompt_logprobs is None and plain.choices[0].token_ids == responses[1].choices[0].token_ids


def test_a_dense_model_has_none_to_report(folder):
    with load_engine(folder, "native") as engine, pytest.raises(UnsupportedError, match="no experts"):
        one(engine, "Hi", **CONFIG)
