import pytest
import tiny
import torch
import transformers
from checks import ids, is_idle, logprobs_of, one

from framework import UnsupportedError, load_engine

COMMON = {"vocab_size": tiny.VOCAB, "d_model": 32, "decoder_start_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
SIZES = {
    "t5": {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
    "bart": {"encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4},
}


@pytest.fixture(scope="module", params=SIZES)
def pair(request, tmp_path_factory):
    config = transformers.AutoConfig.for_model(request.param, **COMMON, **SIZES[request.param])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = tiny.nudged(transformers.AutoModelForSeq2SeqLM.from_config(config).eval())
    with load_engine(
        tiny.save(tmp_path_factory.mktemp("seq2seq"), model, tiny.byte_tokenizer(template=None))
    ) as engine:
        yield engine, model


def oracle(model, prompt, output):
    with torch.no_grad():
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[tiny.BOS, *output[:-1]]])).logits[0]
    return logits.log_softmax(-1).gather(1, torch.tensor(output)[:, None])[:, 0]


def test_ragged_batches_equal_plain_forward_passes(pair):
    engine, model = pair
    configs = [{"seed": index, "n": 1 + index % 2, "max_tokens": 3 + 4 * index, "logprobs": True} for index in range(5)]
    configs[2]["regex"] = "[a-z] good night [0-9]"
    for response in engine.infer([ids(tiny.random_ids(length, length)) for length in (20, 17, 18, 1, 19)], configs):
        expected = oracle(model, response.prompt_token_ids, response.choices[0].token_ids)
        torch.testing.assert_close(logprobs_of(response), expected, atol=1e-3, rtol=0)
    assert engine.info.backend == "transformers" and is_idle(engine)


def test_a_continuation_is_the_decoders_text(pair):
    engine, model = pair
    pairs = [("good nig", "ht river"), ("good nig", "h"), ("a", "b" * 300)]
    for texts, score in zip(pairs, engine.score(pairs), strict=True):
        assert score.logprob == pytest.approx(oracle(model, *map(engine.tokenize, texts)).sum().item(), abs=0.01)
    with pytest.raises(UnsupportedError, match="gives its prompt no probability"):
        one(engine, "Hi", prompt_logprobs=0)
    with pytest.raises(UnsupportedError, match="decoder-only"):
        one(engine, "Hi", num_beams=2)
    assert not engine.capabilities.honours("num_beams")
