"""Each round's prompts, as the ids that every engine gets."""

import json
import random
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import vocab_size
from benchmarks.runner import Task
from framework.apps.bench.texts import Texts
from framework.apps.bench.workloads import Workload


class Tasks:
    def __init__(self, folder: Path, texts: Texts) -> None:
        self._folder, self._texts, self._rng = folder, texts, random.Random(0)

    def draw(self, workload: Workload) -> Task:
        if workload.prompt_tokens is not None:
            return Task(workload, workload.random_prompts(vocab_size(self._folder), self._rng), stop_ids=[])
        conversations = self._texts.conversations(workload, self._rng)
        prompts = self._tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
        eos = json.loads((self._folder / "config.json").read_text())["eos_token_id"]
        return Task(workload, prompts, eos if isinstance(eos, list) else [eos])

    @cached_property
    def _tokenizer(self) -> Any:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self._folder)
