"""Short TRL runs on tiny models. As a script, it is one process of a run under accelerate."""

import json
import os
import signal
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import huggingface_hub

import framework_trl

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # the hub may have read its environment already

PROMPTS = ["good night", "green river", "blue Thursday", "good river"]
DIFFERENCE = "sampling/sampling_logp_difference/max"
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
SMALL = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6, "max_steps": 3}
EXACT = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}


class Recorder:
    """A reward that differs within a group, and keeps every step's completions."""

    __name__ = "recorder"

    def __init__(self):
        self.ids, self.completions = [], []

    def __call__(self, completions, completion_ids, **_):
        self.ids.append(completion_ids)
        self.completions.append(completions)
        return [sum(ids) / 100 for ids in completion_ids]


def trainer_for(model, output, rows=None, kind="GRPO", config=None, **arguments):
    settings = QUIET | SMALL | EXACT | {"learning_rate": 0.02, "temperature": 0.7}
    settings |= {"shuffle_dataset": False} | (config or {})  # TRL shuffles otherwise after resuming
    args = getattr(framework_trl, f"{kind}Config")(str(output), **settings)
    data = datasets.Dataset.from_list(rows or [{"prompt": prompt} for prompt in PROMPTS])
    model = str(model) if isinstance(model, Path) else model
    return getattr(framework_trl, f"{kind}Trainer")(model, Recorder(), args, data, **arguments)


def trained(*arguments, **keywords):
    trainer = trainer_for(*arguments, **keywords)
    trainer.train()
    return trainer


def rollouts(trainer):
    return trainer.reward_funcs[0].ids


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_on_policy(trainer):
    """The steps are so large that weights which are one step old would differ by far more."""
    differences = logged(trainer, DIFFERENCE)
    assert len(differences) == trainer.args.max_steps and max(differences) < 1e-3
    assert all(norm > 0 for norm in logged(trainer, "grad_norm"))


def _die_in_mid_upload(trainer):
    from framework_remote.uploads import Upload

    whole = Upload.parts

    async def half(upload):
        part = await anext(whole(upload))
        yield part[: len(part) // 2]
        os.kill(os.getpid(), signal.SIGKILL)

    Upload.parts = half
    trainer._policy.awake().update_weights(trainer.model)


def _one_process(folder, output, server):
    """Trains on an engine of its own, and then on the server. The first process is killed as it uploads."""
    config = {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}  # one group spans both processes
    runs = [trained(folder, output, config=config, engine_options=each) for each in ({}, server)]
    for run in runs:
        assert run.accelerator.num_processes == 2
        assert_on_policy(run)
    (response,) = runs[1].engine.infer(["Hi"], {"max_tokens": 4, "seed": 0, "logprobs": True})
    report = {"rollouts": [rollouts(run) for run in runs], "choice": response.choices[0].model_dump(mode="json")}
    (output / f"{os.environ['RANK']}.json").write_text(json.dumps(report))
    runs[1].accelerator.wait_for_everyone()
    if runs[1].accelerator.is_main_process:
        runs[1].model.lm_head.weight.data.neg_()
        runs[1].model.model.embed_tokens.weight.data.neg_()
        _die_in_mid_upload(runs[1])
    os._exit(0)


if __name__ == "__main__":
    _one_process(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
