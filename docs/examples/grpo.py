"""Teaches a model to answer in about 20 characters, with TRL's GRPO. Only the trainer's import is not TRL's."""

import argparse

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from framework_trl import GRPOTrainer

THINGS = ["river", "metal", "fruit", "city", "bird", "planet", "tree", "sport"]


def brevity(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """1 at 20 characters, falling to 0 at 100."""
    return [max(0.0, 1 - abs(len(turns[0]["content"]) - 20) / 80) for turns in completions]


def train(model: str, steps: int, lora: bool, output: str) -> list[dict[str, float]]:
    """Returns what TRL logged at each step."""
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": f"Describe a {each}."}] for each in THINGS]
    args = GRPOConfig(
        output,
        max_steps=steps,
        learning_rate=1e-3 if lora else 3e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=20,
        temperature=0.7,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=brevity,
        args=args,
        train_dataset=Dataset.from_dict({"prompt": chats}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if lora else None,
    )
    trainer.train()
    return [entry for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--output", default="grpo-output")
    arguments = parser.parse_args()
    for entry in train(arguments.model, arguments.steps, arguments.lora, arguments.output):
        difference = entry["sampling/sampling_logp_difference/max"]
        print(f"step {entry['step']}: reward {entry['reward']:.2f}, logprobs differ by at most {difference:.1e}")
