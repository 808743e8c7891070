"""Whole generations on the GPU kernels, beside the reference kernels."""

import pytest
import tiny
import torch
from checks import between_steps, bits, ids, is_idle, one, token_ids
from head_sizes import with_two_head_sizes
from runners import assert_like, driver

from framework import BatchError, EngineError, load_engine

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 48, "block_size": 16, "max_model_len": 256}
PREFIX = tiny.random_ids(60)
GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": True, "ignore_eos": True}
# Of a logprob. Activations are rounded between kernels, where the reference keeps float32.
TOLERANCE = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.08}


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


def assert_like_reference(folder, responses, dtype):
    """Each greedy token is the reference's best or within rounding of it, and has the reference's logprob."""
    with load_engine(folder, "native", kernels="reference", dtype="float32") as reference:
        for response in responses:
            for choice in response.choices:
                for position, entry in enumerate(choice.logprobs.content):
                    text = ids(response.prompt_token_ids + choice.token_ids[:position])
                    (expected,) = one(reference, text, max_tokens=1, top_logprobs=20).choices[0].logprobs.content
                    candidates = {each.token_id: each.logprob for each in expected.top_logprobs}
                    assert entry.logprob == pytest.approx(candidates[entry.token_id], abs=TOLERANCE[dtype])
                    assert candidates[entry.token_id] > max(candidates.values()) - TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_xformers_through_mixed_steps_prefix_hits_windows_and_padded_graphs(qwen, cuda, dtype):
    requests = [ids([7]), ids(PREFIX), ids([*PREFIX[:40], 9, 8, 7])]
    configs = [GREEDY | {"max_tokens": count} for count in (10, 7, 4)]  # the second outgrows the narrow tables
    with load_engine(qwen, "native", dtype=dtype, **SMALL) as engine:
        info = engine.info
        assert (info.device, info.kernels, info.products, info.cuda_graphs) == ("cuda:0", "xformers", "cublas", 3)
        responses = engine.infer(requests, configs)
        responses.append(one(engine, requests[1], **GREEDY | {"max_tokens": 2}))
        assert is_idle(engine)
    assert list(map(cached, responses)) == [0, 0, 32, 48]
    assert_like_reference(qwen, responses, dtype)
    if cuda:
        ran = {name for name, count in cuda.counts.items() if count}
        assert ran >= {
            "replays",
            "_reduce",
            "accepted PagedBlockDiagonalGappyKeysMask",
            "accepted BlockDiagonalCausalFromBottomRightMask",
            "accepted BlockDiagonalCausalLocalAttentionFromBottomRightMask",
        }


@pytest.mark.parametrize("kernels", ["xformers", "triton"])
def test_preemption_and_forks(qwen, kernels):
    requests = [ids(tiny.random_ids(length, length)) for length in (14, 13)]
    with load_engine(qwen, "native", dtype="float16", kernels=kernels, num_blocks=4, **SMALL) as engine:
        responses = engine.infer(requests, [GREEDY | {"n": 2}, GREEDY])
        assert engine.stats().preemptions > 0 and is_idle(engine)
    assert_like_reference(qwen, responses, "float16")


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("llama", {"head_dim": 20, "num_attention_heads": 6, "hidden_act": "relu", "mlp_bias": True})],
)
def test_float32_samples_the_very_tokens_of_the_reference(tmp_path, family, settings):
    folder = tiny.save(tmp_path, tiny.random_model(family, **settings))
    requests = [ids(PREFIX[:length]) for length in (3, 21)]
    configs = [
        {"seed": 1, "n": 2, "max_tokens": 5, "logprobs": True, "frequency_penalty": 2, "temperature": 0.2},
        {"seed": 2, "max_tokens": 7, "logprobs": True, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.5},
    ]
    with load_engine(folder, "native", kernels="reference") as reference:
        # One choice ends at a stop token, which the engine reads only after it has started the next step.
        configs[0]["stop_token_ids"] = [token_ids(one(reference, requests[0], **configs[0]))[0][2]]
        expected = reference.infer(requests, configs)
    with load_engine(folder, "native", **SMALL | {"block_size": 5}) as engine:
        assert (engine.info.dtype, engine.info.kernels, engine.info.products) == ("float32", "triton", "triton")
        responses = engine.infer(requests, configs)
        assert is_idle(engine)
    assert list(map(token_ids, responses)) == list(map(token_ids, expected))
    assert expected[0].choices[0].finish_reason == "stop"

    def logprobs(responses):
        return [entry.logprob for each in responses for choice in each.choices for entry in choice.logprobs.content]

    assert logprobs(responses) == pytest.approx(logprobs(expected), abs=TOLERANCE["float32"])


def test_constraints_processors_and_scores_equal_the_references(tmp_path):
    def avoid_repeats(output, scores):
        scores[output] = -torch.inf
        return scores

    common = {"seed": 1, "max_tokens": 4, "top_logprobs": 2}
    configs = [
        common | {"regex": "[a-f] good night[0-9]+", "max_tokens": 5, "logprobs_mode": "processed"},
        common | {"logits_processors": [avoid_repeats], "temperature": 0, "ignore_eos": True},
        common | {"prompt_logprobs": 2, "max_tokens": 2},
    ]
    folder, results = tiny.save(tmp_path, tiny.random_model(num_hidden_layers=1)), []
    for kernels in ("reference", "triton"):
        with load_engine(folder, "native", kernels=kernels, num_blocks=8, **SMALL) as engine:
            responses = engine.infer([ids(PREFIX[:length]) for length in (3, 4, 5)], configs)
            (score,) = engine.score([(PREFIX[:3], PREFIX[3:6])], temperature=0.7)
            assert is_idle(engine)
        entries = [entry for each in responses for entry in each.choices[0].logprobs.content]
        entries += [*responses[2].prompt_logprobs[1:], *score.tokens]
        results.append([each for entry in entries for each in (entry, *entry.top_logprobs)])
    expected, actual = results
    assert [each.token_id for each in actual] == [each.token_id for each in expected]
    assert [each.logprob for each in actual] == pytest.approx([each.logprob for each in expected], abs=1e-4)


def test_capped_scores_run_on_our_own_kernel(tmp_path, caplog):
    folder = tiny.save(tmp_path, tiny.distinctive_model("gemma2"))
    with load_engine(folder, "native", dtype="float16", enforce_eager=True, num_blocks=8, **SMALL) as engine:
        assert (engine.info.kernels, engine.info.cuda_graphs) == ("triton", 0)
        response = one(engine, ids(PREFIX[:25]), **GREEDY | {"max_tokens": 3})
    assert "xformers cannot cap attention scores" in caplog.text
    assert_like_reference(folder, [response], "float16")


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "mixtral", "qwen3_moe", "lfm2"])
def test_a_family_equals_transformers_past_its_window_and_in_a_padded_graph(family):
    one_layer = {} if family in ("gemma3_text", "lfm2") else {"num_hidden_layers": 1}
    model, texts = tiny.distinctive_model(family, **one_layer), [PREFIX[:24], PREFIX[:2], PREFIX[5:8]]
    with driver(model, batch_invariant=True) as native:
        together = native.run(*texts)
        if native.architecture.stacked_tensors():
            assert native.run(texts[2]) == together[2:]
    for tokens, text in zip(together, texts, strict=True):
        assert_like(model, tokens, text)


def test_batch_invariant_bits_do_not_depend_on_scheduling(qwen):
    requests = [ids(PREFIX + PREFIX[:9]), ids(PREFIX[:35]), ids([5])]
    config = {"seed": 3, "max_tokens": 4, "top_logprobs": 2, "top_p": 0.9, "ignore_eos": True}
    alone = {"block_size": 64, "max_num_seqs": 1, "enable_prefix_caching": False, "enforce_eager": True}
    results = []
    for options in (alone, SMALL | {"max_num_batched_tokens": 23, "block_size": 7}):
        with load_engine(qwen, "native", batch_invariant=True, num_blocks=20, **options) as engine:
            assert (engine.info.batch_invariant, engine.info.kernels, engine.info.products) == (True, *["triton"] * 2)
            responses = engine.infer(requests, config)
            results.append(list(map(bits, responses)))
    assert cached(responses[1]) > 0
    assert results[0] == results[1]


def test_a_state_keeps_its_bits_through_chunks_forks_and_prefix_hits(tmp_path):
    folder = tiny.save(
        tmp_path, tiny.distinctive_model("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    )
    request, config = ids(PREFIX[:11]), {"seed": 3, "n": 2, "max_tokens": 3, "top_logprobs": 2, "ignore_eos": True}
    options = SMALL | {"batch_invariant": True, "num_blocks": 12, "max_model_len": 32, "max_num_seqs": 2}
    with load_engine(folder, "native", enforce_eager=True, **options) as engine:
        whole = one(engine, request, **config)
    with load_engine(folder, "native", **options | {"max_num_batched_tokens": 5, "block_size": 4}) as engine:
        cold, warm = (one(engine, request, **config) for _ in range(2))
    assert cached(warm) > 0
    assert bits(whole) == bits(cold) == bits(warm)


def test_xformers_serves_layers_that_differ_in_their_head_size(monkeypatch):
    model = with_two_head_sizes(monkeypatch)
    with driver(model, dtype="float16", kernels="xformers", enforce_eager=True) as native:
        assert_like(model, native.run(PREFIX[:19])[0], PREFIX[:19], 0.05)


@pytest.mark.parametrize(("kernels", "fault"), [("xformers", "overflow"), ("triton", "overflow"), ("xformers", "nan")])
def test_nan_fails_its_own_request_and_not_one_that_shares_its_prefix(tmp_path, kernels, fault):
    model = tiny.random_model(head_dim=16, num_hidden_layers=2)
    with torch.no_grad():
        embedding, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
        embedding[:, 0] = 0
        embedding[200, 0] = torch.nan if fault == "nan" else 100
        attention.v_proj.weight[0, 0] = 60000  # so this token's value overflows, and its key does not
    folder, config = tiny.save(tmp_path, model), GREEDY | {"max_tokens": 2, "logit_bias": {200: -100}}
    options = SMALL | {"dtype": "float16", "kernels": kernels, "num_blocks": 8, "enforce_eager": True}
    with load_engine(folder, "native", **options) as engine:
        with pytest.raises(BatchError, match=r"1 of 2 .*request 0: .*NaN") as caught:
            engine.infer([ids([*PREFIX[:16], 200]), ids([*PREFIX[:16], 6])], config)
        engine.flush_cache()
        with pytest.raises(EngineError, match="NaN"):
            engine.submit(ids([5, 200, *PREFIX[:15]]), config).result()  # within a full block
        assert is_idle(engine) and engine.stats().cached_blocks == 0
    assert cached(caught.value.results[1]) == 16
    assert_like_reference(folder, caught.value.results[1:], "float16")


def test_a_step_copies_to_the_host_once_and_the_next_is_queued_before_that_is_read(qwen, simulated):
    with load_engine(qwen, "native", num_blocks=4, **SMALL | {"max_num_seqs": 1}) as engine:
        simulated.counts.clear()
        one(engine, ids([5, 6]), max_tokens=5, top_logprobs=2, top_k=5, presence_penalty=1, ignore_eos=True)
        names = ("downloads", "reads with a later step queued", "replays", "waits")
        assert [simulated.counts[name] for name in names] == [5, 4, 4, 0]


def test_two_ranks(qwen, cuda):
    if not cuda and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    requests, config = [ids(PREFIX[:23]), ids([5])], GREEDY | {"max_tokens": 3}
    options = SMALL | {"dtype": "float16", "max_num_seqs": 2, "max_num_batched_tokens": 24}
    with load_engine(qwen, "native", tensor_parallel_size=2, **options) as engine:
        assert engine.info.kernels == "xformers"
        assert_like_reference(qwen, engine.infer(requests, config), "float16")
    results = []
    for ranks in (1, 2):
        with load_engine(
            qwen, "native", tensor_parallel_size=ranks, batch_invariant=True, num_blocks=4, **options
        ) as engine:
            results.append(list(map(bits, engine.infer(requests, config))))
    assert results[0] == results[1]


def test_routed_experts_and_an_update_in_flight_on_a_runner_that_runs_ahead():
    model, tokenizer = tiny.distinctive_model("qwen3_moe"), tiny.byte_tokenizer()
    requests, config = [ids(PREFIX[:5]), ids([7])], GREEDY | {"max_tokens": 4, "return_routed_experts": True}
    options = {"tokenizer": tokenizer, "dtype": "float32"}
    with load_engine(model, "native", kernels="reference", **options) as reference:
        expected = reference.infer(requests, config)
    with load_engine(
        model, "native", kernels="triton", max_num_seqs=2, max_model_len=32, num_blocks=8, **options
    ) as engine:
        engine.pause()
        handles = [engine.submit(each, config) for each in requests]
        between_steps(engine, 2, lambda: engine.update_weights(model, running="recompute"))
        for handle, other in zip(handles, expected, strict=True):
            (found,), (wanted,) = handle.result(60).choices, other.choices
            assert (found.token_ids, found.routed_experts) == (wanted.token_ids, wanted.routed_experts)
            assert found.weight_versions == [0, 0, 1, 1]
