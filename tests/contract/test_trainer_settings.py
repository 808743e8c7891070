"""What decides a model's answers beside its tensors must reach the engine, or be refused."""

import pytest
import tiny
from peft.helpers import rescale_adapter_scale

from framework import InferRequest, InvalidRequestError, load_engine


def test_an_adapter_keeps_the_scale_that_its_layers_have(model, folder, tmp_path):
    adapted = tiny.random_adapter(tmp_path, model, use_rslora=True, rank_pattern={"q_proj": 2})
    prompt = tiny.random_ids(12)
    with load_engine(folder, "native", threads=1) as engine, rescale_adapter_scale(adapted, 0.3):
        engine.load_adapter("weak", adapted)
        config = {"temperature": 0, "max_tokens": 3, "logprobs": True}
        (adapter,) = engine.infer([InferRequest(prompt_token_ids=prompt, adapter="weak")], config)
        engine.update_weights(adapted)
        (merged,) = engine.infer([InferRequest(prompt_token_ids=prompt)], config)
    found, expected = ([token.logprob for token in each.choices[0].logprobs.content] for each in (adapter, merged))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", [{"rope_theta": 50.0}, {"rms_norm_eps": 0.1}])
def test_weights_of_a_model_with_other_settings_are_refused(folder, backend, settings):
    with load_engine(folder, backend) as engine, pytest.raises(InvalidRequestError, match="another model"):
        engine.update_weights(tiny.random_model(**settings))


def test_a_peft_model_that_runs_unmerged_refuses_another_scale(model, tmp_path):
    with load_engine(tiny.random_adapter(tmp_path, model), "transformers", tokenizer=tiny.byte_tokenizer()) as engine:
        assert engine.update_weights(tiny.random_adapter(tmp_path, model, seed=1)) == 1
        with pytest.raises(InvalidRequestError, match="LoRA scales differ"):
            engine.update_weights(tiny.random_adapter(tmp_path, model, lora_alpha=60))
