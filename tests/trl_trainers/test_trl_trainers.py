"""TRL's own figure for the gap between the sampler's logprobs and the trainer's is the oracle."""

import copy
import os
import re
import runpy
import tomllib
from pathlib import Path

import peft
import pytest
import seeing
import tiny
import torch
import trl_runs
from trl_runs import assert_on_policy, rollouts, trained, trainer_for

from framework import InferError, InferRequest, InvalidRequestError, UnsupportedError
from framework_trl import releases

CHATS = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in trl_runs.PROMPTS]


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return trained(folder, tmp_path_factory.mktemp("run"), config={"save_strategy": "steps", "save_steps": 2})


def assert_has_the_trainers_weights(trainer):
    ids = tiny.random_ids(9)
    with torch.no_grad():
        expected = trainer.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max().item()
    (response,) = trainer.engine.infer([InferRequest(prompt_token_ids=ids)], {"max_tokens": 1, "top_logprobs": 1})
    assert response.choices[0].logprobs.content[0].top_logprobs[0].logprob == pytest.approx(expected, abs=1e-3)


def test_grpo_samples_from_each_steps_weights_and_sleeps_between(run):
    assert_on_policy(run)
    assert all(len({tuple(ids) for ids in step}) == 8 for step in rollouts(run))
    with pytest.raises(InferError, match="sleep"):
        run._policy._engine.infer(["Hi"])
    assert run.engine.info.backend == "native"
    assert_has_the_trainers_weights(run)


def test_a_seed_repeats_a_run_whatever_is_evaluated_or_resumed(run, folder, tmp_path):
    config = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    evaluated = trained(folder, tmp_path, config=config, eval_dataset=run.train_dataset.select([0]))
    assert [step for step in rollouts(evaluated) if len(step) == 8] == rollouts(run)
    assert all(map(torch.equal, trained(folder, tmp_path).model.parameters(), run.model.parameters()))

    resumed = trainer_for(folder, tmp_path)
    resumed.train(resume_from_checkpoint=f"{run.args.output_dir}/checkpoint-2")
    assert rollouts(resumed) == rollouts(run)[2:]
    assert rollouts(trained(folder, tmp_path, config={"seed": 1}))[0] != rollouts(run)[0]


def test_training_again_from_the_same_step_number_syncs(folder, tmp_path):
    trainer = trained(folder, tmp_path, config={"max_steps": 1})
    trainer.train()
    assert_on_policy(trainer)


@pytest.mark.parametrize(
    "config",
    [
        {"top_k": 5, "top_p": 0.9},
        {"repetition_penalty": 1.3, "min_p": 0.05},
        {"use_vllm": True, "vllm_enable_sleep_mode": True, "gradient_accumulation_steps": 2, "steps_per_generation": 1},
        {"loss_type": "vespo", "temperature": 1.0, "gradient_checkpointing": True},
    ],
    ids=lambda config: next(iter(config)),
)
def test_the_logprobs_are_the_trainers(folder, tmp_path, config):
    trainer = trained(folder, tmp_path, CHATS, config=config)
    assert_on_policy(trainer)
    assert trainer.args.use_vllm == config.get("use_vllm", False)


@pytest.mark.parametrize("lora", [{}, {"use_dora": True, "modules_to_save": ["norm"]}], ids=["lora", "dora"])
def test_peft(folder, tmp_path, lora, backend):
    config = peft.LoraConfig(r=4, target_modules="all-linear", **lora)
    trainer = trained(folder, tmp_path, config={"beta": 0.1}, peft_config=config, backend=backend)
    assert_on_policy(trainer)
    assert trainer.engine.info.backend == backend


def test_trls_default_precision_is_followed(folder, tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setattr(os, "environ", dict(os.environ))  # a config leaves its precision there
    try:
        trainer = trained(folder, tmp_path, config={"bf16": None, "max_steps": 2})
        assert trainer.engine.info.dtype == "bfloat16" and max(trl_runs.logged(trainer, trl_runs.DIFFERENCE)) < 0.3
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_rloo(folder, tmp_path):
    trainer = trained(folder, tmp_path, CHATS, kind="RLOO")
    assert trainer.engine.weight_version == 3
    assert_has_the_trainers_weights(trainer)


def test_the_checkpoints_sampling_defaults_are_set_aside(run, model, tmp_path):
    folder = tiny.save(tmp_path / "model", model, generation={"do_sample": True, "min_p": 0.9, "eos_token_id": 1})
    assert rollouts(trained(folder, tmp_path, config={"max_steps": 1})) == rollouts(run)[:1]


def test_generation_kwargs_take_transformers_and_vllms_names(folder, tmp_path):
    kept = {5, 6}
    names = {"max_new_tokens": 3, "suppress_tokens": sorted(set(range(tiny.VOCAB)) - kept), "use_cache": True}
    trainer = trained(folder, tmp_path, config={"max_steps": 1, "generation_kwargs": names})
    assert all(len(ids) == 3 and set(ids) <= kept for ids in rollouts(trainer)[0])

    names = {"structured_outputs": {"regex": "[a-f]{3}"}}
    trainer = trained(folder, tmp_path, config={"max_steps": 2, "generation_kwargs": names})
    assert all(re.fullmatch("[a-f]{3}", text) for text in trainer.reward_funcs[0].completions[0])
    assert_on_policy(trainer)

    for name in ("no_repeat_ngram_size", "n"):
        with pytest.raises(InvalidRequestError, match=name):
            trainer_for(folder, tmp_path, config={"generation_kwargs": {name: 2}})


def test_a_model_that_native_lacks_runs_on_transformers_unless_native_is_named(tmp_path):
    arguments = {"processing_class": tiny.byte_tokenizer(), "config": {"max_steps": 2}}
    model = tiny.random_model("xglm", ffn_dim=32)
    with pytest.raises(UnsupportedError):
        trained(model, tmp_path, backend="native", **arguments)
    trainer = trained(tiny.random_model("xglm", ffn_dim=32), tmp_path, **arguments)
    assert trainer.engine.info.backend == "transformers"


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_images(tmp_path, family):
    model, processor = seeing.save_seeing_model(tmp_path / "model", family)
    clear = seeing.drawn("red").convert("RGBA")
    clear.putalpha(90)
    rows = [CHATS[0] | {"image": image} for image in (seeing.drawn("blue"), clear)]
    trainer = trained(model, tmp_path, rows, config={"max_steps": 2}, processing_class=processor)
    assert_on_policy(trainer)
    assert trainer.engine.info.backend == "native"


def test_tools_over_several_turns(tmp_path):
    from trl import chat_template_utils

    def double(x: int) -> int:
        """Doubles a number.

        Args:
            x: The number.
        """
        return 2 * x

    tokenizer = tiny.byte_tokenizer(template=chat_template_utils.qwen3_chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    model = tiny.random_model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    # A random model calls a tool only if it is made to.
    call = r'<tool_call>\n\{"name": "double", "arguments": \{"x": [1-9]\}\}\n</tool_call>'
    config = {"max_steps": 2, "max_completion_length": 400, "max_tool_calling_iterations": 2}
    config |= {"vllm_structured_outputs_regex": call, "per_device_train_batch_size": 4}
    config |= {"generation_kwargs": {"eos_token_id": tokenizer.eos_token_id}}
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    trainer = trained(model, tmp_path, CHATS, config=config, processing_class=tokenizer, tools=[double])
    assert_on_policy(trainer)
    for turns in trainer.reward_funcs[0].completions[-1]:
        assert [turn["role"] for turn in turns] == ["assistant", "tool", "assistant", "tool", "assistant"]
        assert turns[3]["content"] == str(2 * turns[2]["tool_calls"][0]["function"]["arguments"]["x"])


@pytest.mark.filterwarnings("ignore:.*rollout_func")
def test_a_rollout_func_gets_the_engine(model, tmp_path):
    def rollout(prompts, trainer):
        config = {"max_tokens": 4, "temperature": 0.7, "logprobs": True, "logprobs_mode": "tempered", "seed": 0}
        responses = trainer.engine.infer([InferRequest(prompt=text) for text in prompts], config, use_tqdm=False)
        return {
            "prompt_ids": [each.prompt_token_ids for each in responses],
            "completion_ids": [each.choices[0].token_ids for each in responses],
            "logprobs": [[token.logprob for token in each.choices[0].logprobs.content] for each in responses],
        }

    arguments = {"processing_class": tiny.byte_tokenizer(), "rollout_func": rollout}
    assert_on_policy(trained(copy.deepcopy(model), tmp_path, **arguments))


def test_other_releases_of_trl_are_refused(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["trl"] == [f"trl=={releases.TESTED}.*"]
    for other in ("1.19.2", "1.21.0", "1.200.0"):
        monkeypatch.setattr(releases, "version", lambda _, other=other: other)
        with pytest.raises(ImportError, match=f"{other} is installed"):
            releases.require_tested_trl()


@pytest.mark.parametrize("lora", [False, True])
def test_the_example_runs(folder, tmp_path, lora):
    example = runpy.run_path(Path(__file__).parents[2] / "docs/examples/grpo.py")
    log = example["train"](str(folder), steps=2, lora=lora, output=str(tmp_path))
    assert len(log) == 2 and all(entry[trl_runs.DIFFERENCE] < 1e-3 for entry in log)


def test_the_benchmark_runs(folder, capsys):
    from benchmarks import trl_race

    flags = [f"--model={folder}", "--steps=1", "--tokens=4", f"--threads={torch.get_num_threads()}"]
    trl_race.run(trl_race.new_parser().parse_args(flags))
    assert re.search(r"\| generating( \| [\d.]+){3} \|\n\| whole step", capsys.readouterr().out)
