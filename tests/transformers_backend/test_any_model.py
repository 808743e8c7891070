import gc
import weakref

import pytest
import tiny
import torch
from checks import assert_greedy_like, ids, is_idle, logprobs_of, one, oracle_logprobs

from framework import BatchError, InvalidRequestError, load_engine
from framework_transformers.causal_model import CausalModel

GREEDY = {"temperature": 0, "max_tokens": 10, "logprobs": True, "ignore_eos": True}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 48}),
        ("bloom", {}),  # ALiBi, and no position ids
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 8, "head_dim": 12}),
        ("mixtral", {"num_local_experts": 4}),
        ("mamba", {}),  # a recurrent state
        ("rwkv", {"attention_hidden_size": 48}),  # a state of its own kind
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}),
        ("minimax", {"num_local_experts": 4, "head_dim": 12, "block_size": 8}),  # a cache that cannot drop a row
        ("roberta", {"is_decoder": True}),  # positions that do not start at 0
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 35}}),
    ],
)
def test_ragged_batches_that_come_and_go_equal_plain_forward_passes(family, settings, caplog):
    model = tiny.random_model(family, **settings)
    lengths = (20, 20, 17, 3, 36, 1, 12)
    configs = [GREEDY | {"max_tokens": 3 + 5 * (index % 3), "n": 1 + index % 2} for index in range(len(lengths))]
    with load_engine(model, tokenizer=tiny.byte_tokenizer(), max_num_seqs=5) as engine:
        assert engine.info.backend == "transformers"
        for response in engine.infer([ids(tiny.random_ids(n, seed)) for seed, n in enumerate(lengths)], configs):
            assert_greedy_like(model, response)
            assert response.choices[-1].token_ids == response.choices[0].token_ids
        assert is_idle(engine)
    assert ("keeps no cache" in caplog.text) == (family in ("rwkv", "minimax"))


def test_longrope_stays_right_as_a_text_outgrows_its_short_factors():
    model = tiny.random_model(rope_parameters=LONGROPE | {"original_max_position_embeddings": 16})
    with load_engine(model, tokenizer=tiny.byte_tokenizer()) as engine:
        response = one(engine, ids(tiny.random_ids(12)), **GREEDY)
    torch.testing.assert_close(logprobs_of(response)[5:], oracle_logprobs(model, response)[5:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_requests_share_forward_passes(family, settings):
    model, sizes = tiny.random_model(family, **settings), []
    with load_engine(model, tokenizer=tiny.byte_tokenizer()) as engine:
        model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output.logits)))
        engine.infer([ids(tiny.random_ids(length)) for length in (100, 3, 3, 3)], GREEDY)
    assert sizes == [1, 3] + [4] * 9


def test_a_model_in_training_gives_clean_answers_and_is_left_as_it_was():
    model = tiny.random_model("gpt2", resid_pdrop=0.5).train()
    model.training = False  # the root alone
    model.generation_config.top_k = 7
    with load_engine(model, tokenizer=tiny.byte_tokenizer()) as engine:
        response = one(engine, "Hi", **GREEDY)
    assert all(module.training for module in model.transformer.modules())
    assert response.config.top_k == 7
    assert_greedy_like(model.eval(), response)


def test_a_failed_pass_fails_its_requests_and_the_error_does_not_hold_the_model():
    model = tiny.random_model()

    def fail(*_):
        raise torch.OutOfMemoryError("too big")

    with load_engine(model, tokenizer=tiny.byte_tokenizer()) as engine:
        with model.register_forward_hook(fail), pytest.raises(BatchError, match="too big") as _kept:
            one(engine, "Hi", **GREEDY)
        assert_greedy_like(model, one(engine, "Hi", **GREEDY))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("operation", ["select", "merge"])
def test_running_out_of_memory_between_passes_does_not_stop_the_engine(model, operation):
    def fail(*_):
        raise torch.OutOfMemoryError("too big")

    with load_engine(model, tokenizer=tiny.byte_tokenizer()) as engine:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(BatchError, match="too big"):
            patch.setattr(CausalModel, operation, fail)
            engine.infer([ids(tiny.random_ids(length)) for length in (100, 3, 3)], GREEDY | {"n": 2})
        assert_greedy_like(model, one(engine, "Hi", **GREEDY))


@pytest.mark.parametrize(("options", "message"), [({}, "needs its tokenizer"), ({"dtype": torch.bfloat16}, "convert")])
def test_options_that_do_not_fit_a_model_in_memory(model, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        load_engine(model, **options)
