"""Speculative decoding on the GPU kernels."""

import pytest
import tiny
from checks import bits, ids, is_idle, one

from framework import load_engine
from framework_native.speculation.draft import DraftModelProposer

OPTIONS = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "block_size": 4, "max_model_len": 32, "num_blocks": 16}
OPTIONS |= {"batch_invariant": True, "enforce_eager": True}
CONFIG = {"temperature": 0, "max_tokens": 6, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    """It has both a state and keys to take back."""
    model = tiny.distinctive_model("lfm2", head_dim=16, num_hidden_layers=2, layer_types=["conv", "full_attention"])
    return tiny.save(tmp_path_factory.mktemp("lfm2"), model)


def test_draft_tokens_change_no_bit_and_are_off_by_default(lfm2, monkeypatch):
    propose, request, config = DraftModelProposer.propose, ids([5, 6, 5, 6, 5]), CONFIG | {"logit_bias": {5: 9, 6: 9}}

    def second_is_wrong(*arguments):
        return [
            [token ^ (index == 1) for index, token in enumerate(tokens[:2])] + tokens[2:]
            for tokens in propose(*arguments)
        ]

    monkeypatch.setattr(DraftModelProposer, "propose", second_is_wrong)
    results = []
    for speculative in ("auto", "ngram", lfm2):
        with load_engine(lfm2, "native", speculative=speculative, **OPTIONS) as engine:
            if speculative == lfm2:
                object.__setattr__(engine._stepper.speculator.proposer, "relative_cost", 0)
                engine.sleep()
                engine.wake()
            results.append(bits(one(engine, request, **config)))
            stats = engine.stats()
            assert (stats.guessed_tokens > 0) == (speculative != "auto") and is_idle(engine)
    assert results[0] == results[1] == results[2]
    assert 0 < stats.accepted_tokens < stats.guessed_tokens


def test_a_draft_model_counts_towards_the_engines_share_of_the_gpu(lfm2, simulated, monkeypatch):
    from framework_native.kernels.cuda import loading

    monkeypatch.setattr(loading, "_RESERVE_BYTES", 0)
    monkeypatch.setattr(loading, "_run_largest_step", lambda *_: None)
    monkeypatch.setattr("framework_native.speculation.choice._GPU_DRAFT_POOL_TOKENS", 4096)
    simulated.total = 8 << 20
    options = {"max_num_seqs": 64, "gpu_memory_utilization": 0.9, "batch_invariant": True, "enforce_eager": True}
    with load_engine(lfm2, "native", speculative=lfm2, **options):
        assert 0.85 < simulated.allocated / simulated.total <= 0.91
