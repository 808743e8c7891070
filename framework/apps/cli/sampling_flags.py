"""A flag for each field of a RequestConfig."""

from __future__ import annotations

from typing import Any

import framework
from framework.apps.cli.flag_values import parse_pairs, parse_schema, text_or_file

SAMPLING_FLAGS: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "Most tokens to write; unset fills the context."),
    "min_tokens": (int, "Tokens to write before anything may stop the choice."),
    "temperature": (float, "0 is greedy."),
    "top_k": (int, "Keep the k likeliest; 0 or -1 is off."),
    "top_p": (float, "Keep the likeliest that hold this much."),
    "min_p": (float, "Keep those this likely next to the best."),
    "repetition_penalty": (float, "Penalty on tokens of the prompt and the output; 1 is off."),
    "presence_penalty": (float, "Once for each token written."),
    "frequency_penalty": (float, "For each time it was written."),
    "logit_bias": (list[str], "Added to a token's logit."),
    "seed": (int, "Unset draws one and reports it."),
    "n": (int, "Number of choices."),
    "stop": (list[str], "Text that ends a choice."),
    "stop_token_ids": (list[int], "A token that ends a choice."),
    "ignore_eos": (bool, "Write on past the end-of-sequence token."),
    "include_stop_str_in_output": (bool, "Keep the stop in the text."),
    "skip_special_tokens": (bool, "Leave special tokens out of the text."),
    "logprobs": (bool, "Report each token's logprob."),
    "top_logprobs": (int, "Also report this many of the likeliest tokens."),
    "logprobs_mode": (str, "Which distribution logprobs come from."),
    "prompt_logprobs": (int, "Report the prompt's logprobs, with this many of the likeliest tokens."),
    "prompt_logprobs_start": (int, "The first prompt position to report."),
    "extra_body": (list[str], "A field sent to the server as given."),
    "json_schema": (str, "Answer in JSON that fits this schema, or the one in this file."),
    "regex": (str, "Answer in text that matches this."),
    "choices": (list[str], "Answer with one of these."),
    "grammar": (str, "Answer in this Lark or GBNF grammar, or the one in this file."),
    "split_reasoning": (bool, "Keep thinking apart from the answer; unset does so in chats."),
    "thinking_token_budget": (int, "Most tokens to think for."),
    "num_beams": (int, "Search this many beams."),
    "length_penalty": (float, "Beams and best-of divide a logprob by the length to this power."),
    "best_of": (int, "Sample this many, and keep the n likeliest."),
    "return_hidden_states": (bool, "Report the last layer's state for each token."),
    "return_sampling_mask": (bool, "Report the ids that each token was drawn from."),
    "return_routed_experts": (bool, "Report the experts that each token went through."),
}
METAVARS = {
    "stop": "TEXT",
    "stop_token_ids": "ID",
    "logit_bias": "ID=BIAS",
    "logprobs_mode": "raw|tempered|processed",
    "extra_body": "NAME=VALUE",
    "json_schema": "JSON|FILE",
    "choices": "TEXT",
    "grammar": "TEXT|FILE",
}


def config_from(flags: dict[str, Any]) -> framework.RequestConfig:
    """A flag that was not given is None, or absent."""
    parsed = {
        "logit_bias": parse_pairs("--logit-bias", flags.get("logit_bias")),
        "extra_body": parse_pairs("--extra-body", flags.get("extra_body")),
        "json_schema": parse_schema(flags.get("json_schema")),
        "grammar": text_or_file("--grammar", flags.get("grammar"), ":"),
    }
    return framework.RequestConfig(**flags | parsed)
