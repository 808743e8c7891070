"""Teaches a model to use more capitals, by policy gradient: sample, reward, step in torch, update the engine."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import load_engine

PROMPTS = ["Greet me.", "Name a river.", "Say goodbye.", "Name a colour."]


def reward(text: str) -> float:
    return sum(character.isupper() for character in text) / max(len(text), 1)


def logprobs_of(model: torch.nn.Module, prompt: list[int], outputs: list[list[int]]) -> torch.Tensor:
    """The trainer's own logprobs for outputs of one length, with their gradients."""
    ids, length = torch.tensor([prompt + output for output in outputs]), len(outputs[0])
    logits = model(ids[:, :-1], logits_to_keep=length).logits
    return logits.log_softmax(-1).gather(2, ids[:, -length:, None])[..., 0]


def train(name: str, steps: int, learning_rate: float) -> list[float]:
    """Returns each step's mean reward."""
    model, means = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    with load_engine(
        model, "native", tokenizer=AutoTokenizer.from_pretrained(name), generation_config="neutral"
    ) as engine:
        for step in range(steps):
            config = {"n": 8, "max_tokens": 6, "ignore_eos": True, "logprobs": True, "seed": step}
            chats = [[{"role": "system", "content": ""}, {"role": "user", "content": text}] for text in PROMPTS]
            responses = engine.infer(chats, config, use_tqdm=False)
            rewards = torch.tensor([[reward(each.message.content) for each in one.choices] for one in responses])
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

            engine.sleep()
            mismatch = 0.0
            for response, advantage in zip(responses, advantages, strict=True):
                trained = logprobs_of(model, response.prompt_token_ids, [each.token_ids for each in response.choices])
                sampled = torch.tensor(
                    [[token.logprob for token in each.logprobs.content] for each in response.choices]
                )
                mismatch = max(mismatch, (trained - sampled).abs().max().item())
                (-(advantage[:, None] * trained).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights(model)
            engine.wake()

            means.append(rewards.mean().item())
            print(f"step {step}: reward {means[-1]:.2f}, logprobs differ by {mismatch:.0e}, {responses[0].text!r}")
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    arguments = parser.parse_args()
    train(arguments.model, arguments.steps, arguments.learning_rate)
