"""Our lm-eval model against lm-eval's own `hf`, on tiny models."""

import functools
import json
import logging

import pytest
import tiny
import torch
import transformers
import typer
from mock_openai import CHAT, MockOpenAI
from mock_sglang import MockSGLang
from mock_tgi import MockTGI
from tokenizers import processors

from framework import InvalidRequestError, UnsupportedError, load_engine

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from framework_lm_eval import FrameworkLM, register_commands
from framework_scaffolding import ScaffoldingLlm

LENGTH = 48
LONG = "The river runs blue and green at night. " * 4
PAIRS = [
    ("good", " night"),
    ("good", " Thursday to you"),
    ("Trailing space ", "here"),
    ("", "No context"),
    ("<s>Own BOS", " too"),
    ("caf\u00e9", " \u6771\u4eac"),
    (LONG, "the end"),
]
CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]
TOKENIZERS = {"bytes": tiny.byte_tokenizer, "bos": lambda: tiny.byte_tokenizer(adds_bos=True)}


def instances(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def both(folder, backend="native", **settings):
    ours = FrameworkLM(folder, backend=backend, dtype="float32", max_length=LENGTH, **settings)
    return ours, HFLM(str(folder), device="cpu", dtype="float32", max_length=LENGTH, **settings)


@pytest.fixture(scope="module", params=[("native", "bytes"), ("transformers", "bos")], ids=str)
def models(request, tmp_path_factory, model):
    backend, kind = request.param
    ours, theirs = both(tiny.save(tmp_path_factory.mktemp(kind), model, TOKENIZERS[kind]()), backend)
    yield ours, theirs
    ours.close()


@pytest.fixture(scope="module")
def engine(folder):
    with load_engine(folder, "native", dtype="float32", threads=1) as engine:
        yield engine


def assert_same_scores(ours, theirs, pairs):
    found, expected = (each.loglikelihood(instances(*pairs)) for each in (ours, theirs))
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    return found


def test_loglikelihoods_are_hfs_and_a_cut_is_warned_of(models, caplog):
    ours, theirs = models
    letters = [("good", chr(code)) for code in range(33, 127)]
    with caplog.at_level(logging.WARNING, "framework.lm_eval"):
        assert_same_scores(ours, theirs, PAIRS + letters)
    assert len([record for record in caplog.records if "are cut" in record.message]) == 1
    over = len(theirs.tok_encode(LONG + "the end")) - LENGTH - 1
    assert ours.get_model_info().items() >= {"truncated_contexts": 1, "truncated_tokens": over}.items()


def test_a_greedy_continuation_is_told(engine, folder):
    ours, theirs = FrameworkLM(engine), HFLM(str(folder), device="cpu", dtype="float32")
    pairs = [(f"{number}:", chr(code)) for number in range(8) for code in range(33, 127)]
    assert any(greedy for _, greedy in assert_same_scores(ours, theirs, pairs))


def test_a_server_that_tells_no_candidates_is_asked_for_the_greedy_answer(engine, folder):
    prompts = [{"prompt": f"{number}:"} for number in range(40)]
    written = engine.infer(prompts, {"max_tokens": 2, "temperature": 0}, use_tqdm=False)
    pairs = [(each["prompt"], answer.text) for each, answer in zip(prompts, written, strict=True)]
    pairs = [(context, text + end) for context, text in pairs if text.isascii() and text for end in ("", "~")][:6]
    with MockTGI(folder) as server, load_engine(folder, "tgi", base_url=server.url) as remote:
        found = assert_same_scores(FrameworkLM(remote), FrameworkLM(engine), pairs)
    assert {greedy for _, greedy in found} == {True, False}


def test_an_appended_eos_is_neither_scored_nor_continued(model, engine):
    tokenizer = tiny.byte_tokenizer()
    appends = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", tiny.EOS)])
    tokenizer.backend_tokenizer.post_processor = appends
    with load_engine(model, "native", tokenizer=tokenizer, dtype="float32", threads=1) as other:
        assert_same_scores(FrameworkLM(other), FrameworkLM(engine), PAIRS)


def test_a_question_that_spells_a_control_token_stays_text(engine):
    ours, chat = FrameworkLM(engine), [{"role": "user", "content": "Is <s>this</s> struck out?"}]
    ((score, _),) = ours.loglikelihood(instances((ours.apply_chat_template(chat), " good")))
    assert score == engine.score([(chat, " good")])[0].logprob


def test_perplexities_are_hfs(models):
    texts = instances(("Short",), (LONG,), (LONG[:LENGTH],))
    found, expected = (each.loglikelihood_rolling(texts) for each in models)
    assert found == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("until", [[], "e", ["</s>", "a", "r"]], ids=str)
def test_generations_are_hfs(models, until):
    asked = [(context, {"until": until, "max_gen_toks": 16}) for context in ("good", "<s>Own BOS", LONG)]
    found, expected = (each.generate_until(instances(*asked)) for each in models)
    assert found == expected and any(found)


def test_a_sentencepiece_answer_has_no_first_space_as_in_hf(tmp_path):
    tokenizer = tiny.metaspace_tokenizer()
    folder = tiny.save(tmp_path, tiny.random_model(vocab_size=len(tokenizer)), tokenizer)
    with load_engine(folder, "transformers") as engine:
        forced = {"max_gen_toks": 2, "logit_bias": {engine.tokenize("night")[0]: 100}}
        assert FrameworkLM(engine).generate_until(instances(("good", forced))) == ["night night"]


def test_chat_templates_are_hfs(models):
    begun = [*CONVERSATION, {"role": "assistant", "content": "The"}]
    for arguments in ((CONVERSATION, True), (begun, False)):
        found, expected = (each.apply_chat_template(*arguments) for each in models)
        assert found == expected


def test_the_engines_own_template_is_used_and_keys_the_prompts(folder, engine):
    with load_engine(folder, "transformers", chat_template="{{ messages[-1].content }}?") as other:
        assert FrameworkLM(other).apply_chat_template(CONVERSATION[1:]) == "Name a river.?"
        assert FrameworkLM(other).tokenizer_name != FrameworkLM(engine).tokenizer_name


def test_a_token_that_spans_the_pair_is_scored(engine):
    ((score, _),) = FrameworkLM(engine).loglikelihood(instances(("a nig", "ht")))
    assert score == engine.score([("a", " night")])[0].logprob < 0


def test_repeats_are_distinct_samples_that_repeat(engine):
    asked = instances(*[("good", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 8})] * 4)
    first = FrameworkLM(engine).generate_until(asked)
    assert len(set(first)) == 4
    assert first == FrameworkLM(engine).generate_until(asked) != FrameworkLM(engine, seed=99).generate_until(asked)


def test_a_cache_serves_only_the_model_that_filled_it(engine, tmp_path, monkeypatch):
    path, asked = str(tmp_path / "cache.db"), instances(*PAIRS)
    first = CachingLM(FrameworkLM(engine), path).loglikelihood(asked)
    monkeypatch.setattr(engine, "score", None)
    assert CachingLM(FrameworkLM(engine), path).loglikelihood(asked) == first
    with pytest.raises(InvalidRequestError, match="another model"):
        CachingLM(FrameworkLM(engine, max_length=LENGTH), path)
    monkeypatch.setattr(engine, "info", engine.info.model_copy(update={"model": "other"}))
    with pytest.raises(InvalidRequestError, match="another model"):
        CachingLM(FrameworkLM(engine), path)


def test_a_cache_tells_controllers_and_defaults_apart(engine, tmp_path):
    with ScaffoldingLlm("majority-vote:n=2", engine) as few, ScaffoldingLlm("majority-vote:n=3", engine) as more:
        CachingLM(FrameworkLM(few), str(tmp_path / "votes.db"))
        with pytest.raises(InvalidRequestError, match="another model"):
            CachingLM(FrameworkLM(more), str(tmp_path / "votes.db"))
        asked = instances((LONG * 8,))
        assert FrameworkLM(few).loglikelihood_rolling(asked) == FrameworkLM(engine).loglikelihood_rolling(asked)
    own = tiny.save(tmp_path / "model", generation={"repetition_penalty": 1.5})
    with load_engine(own) as inheriting, load_engine(own, generation_config="neutral") as neutral:
        (own / "generation_config.json").write_text('{"repetition_penalty": 1.2}')
        with load_engine(own) as edited:
            CachingLM(FrameworkLM(inheriting), str(tmp_path / "defaults.db"))
            for other in (neutral, edited):
                with pytest.raises(InvalidRequestError, match="another model"):
                    CachingLM(FrameworkLM(other), str(tmp_path / "defaults.db"))


def test_a_server_scores_as_hf_does(folder):
    with MockSGLang(folder) as server:
        arguments = f"pretrained={folder},backend=sglang,base_url={server.url},max_length={LENGTH}"
        ours = get_model("framework-infer").create_from_arg_string(arguments, {"batch_size": 1, "device": None})
        assert_same_scores(ours, HFLM(str(folder), device="cpu", max_length=LENGTH), PAIRS)
        ours.close()


def test_a_chat_api_gets_the_conversation_and_cannot_score():
    with MockOpenAI() as server, load_engine("echo", base_url=server.url) as engine:
        ours = FrameworkLM(engine)
        assert ours.generate_until(instances((ours.apply_chat_template(CONVERSATION), {"until": " r"}))) == ["Name a"]
        assert server.bodies(CHAT)[0]["messages"] == CONVERSATION
        with pytest.raises(UnsupportedError, match="only generate_until"):
            ours.loglikelihood(instances(*PAIRS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"top_kk": 1}, "did you mean 'top_k'"), ({"n": 2}, "repeats"), ({"max_gen_toks": 512}, "no room")],
)
def test_bad_generation_settings_are_refused(engine, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        FrameworkLM(engine).generate_until(instances(("good", settings)))


def test_the_command_runs_a_task(folder, tmp_path, monkeypatch):
    rows = [{"question": f"Is {number} odd?", "label": number % 2} for number in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "odd",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": ["no", "yes"],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "odd.yaml").write_text(json.dumps(task))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    only_ours = functools.partialmethod(TaskManager.__init__, include_defaults=False)  # indexing the rest takes 25 s
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    flags = ["--model_args", f"pretrained={folder},threads=1", "--tasks", str(tmp_path / "odd.yaml")]
    flags += ["--apply_chat_template", "--output_path", str(tmp_path / "out")]
    register_commands(app := typer.Typer())
    app(flags, standalone_mode=False)
    (path,) = (tmp_path / "out").rglob("results*.json")
    results = json.loads(path.read_text())
    assert results["config"]["engine"]["backend"] == "native" and results["n-samples"]["odd"]["effective"] == 4


def test_an_adapter_scores_as_in_hf(folder, model, tmp_path):
    tiny.random_adapter(tmp_path, model)
    ours, theirs = both(folder, peft=str(tmp_path))
    assert_same_scores(ours, theirs, PAIRS[:3])
    ours.close()


def test_an_encoder_decoder_scores_as_in_hf(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    ids = {"decoder_start_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
    config = transformers.T5Config(vocab_size=tiny.VOCAB, **sizes, **ids)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        ours, theirs = both(tiny.save(tmp_path, transformers.T5ForConditionalGeneration(config)), "transformers")
    assert_same_scores(ours, theirs, PAIRS[:3] + PAIRS[-1:])
    ours.close()
