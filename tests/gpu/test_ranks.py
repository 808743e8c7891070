import torch

from framework import sampling
from framework.sampling import Draw, SamplingRules
from framework_native.kernels.cuda import sampler


def test_given_tokens_get_their_ranks_beside_drawn_ones(gpu, monkeypatch):
    monkeypatch.setattr(sampler, "DRAWS_AT_ONCE", 3)
    logits = torch.tensor([[1.0, 3, 3, 0, 2], [0, 0, 0, 0, 9], [5, 4, 3, 2, 1]])
    raw, greedy = SamplingRules(logprobs_mode="raw", top_logprobs=1), SamplingRules(temperature=0)
    given = [Draw(raw, row, 0, (), (), token) for row, token in [(0, 1), (0, 2), (0, 3), (1, 2)]]
    draws = [*given, greedy.draw(2, 0, [])]
    with gpu.active():
        results = sampler.sample(gpu, logits.to(gpu.device).__getitem__, draws, None)
        on_gpu = sampler.read_tokens(gpu.download(results)())
    for tokens in (on_gpu, sampling.sample(logits, draws)):
        assert [(token.id, token.rank) for token in tokens] == [(1, 1), (2, 2), (3, 5), (2, 4), (0, None)]
        assert [len(token.top) for token in tokens] == [1, 1, 1, 1, 0]
