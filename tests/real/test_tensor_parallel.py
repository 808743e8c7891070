"""Two gloo ranks on a real model, whose three KV heads divide unevenly."""

import ipaddress

import psutil
import pytest
from checks import bits, one, wait_until
from ranks import rank_processes

from framework import EngineError, load_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Name a river.", "Why is the sky blue? Answer in one sentence.", "Write a haiku about rain."]
CONFIGS = [{"temperature": t, "seed": 7, "n": 2, "max_tokens": 12, "top_logprobs": 5} for t in (0, 0.8, 1.2)]


def test_two_ranks_give_the_bits_of_one_and_a_dead_rank_fails_every_caller():
    with load_engine(MODEL, "native") as engine:
        expected, weight_bytes = list(map(bits, engine.infer(PROMPTS, CONFIGS))), engine.stats().weight_bytes

    with load_engine(MODEL, "native", tensor_parallel_size=2) as engine:
        assert list(map(bits, engine.infer(PROMPTS, CONFIGS))) == expected
        assert (engine.info.tensor_parallel_size, engine.stats().weight_bytes) == (2, weight_bytes)

        ranks = rank_processes()
        addresses = [link.laddr.ip for rank in ranks for link in rank.net_connections("inet")]
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)

        handles = [engine.submit(prompt, {"max_tokens": 4000, "ignore_eos": True}) for prompt in PROMPTS]
        wait_until(lambda: engine.stats().running == len(PROMPTS))
        ranks[1].kill()
        for handle in handles:
            with pytest.raises(EngineError, match=r"rank 1 died \(signal 9"):
                handle.result(30)
        with pytest.raises(EngineError, match="rank 1 died"):
            one(engine, "Hi")
        assert not any(psutil.pid_exists(rank.pid) for rank in ranks)
