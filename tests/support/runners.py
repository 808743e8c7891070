"""Drives a native runner with plans made by hand, below the scheduler."""

import contextlib

import pytest
import tiny
import torch

from framework import InvalidRequestError
from framework.sampling import SamplingRules
from framework_native.blueprint import Blueprint
from framework_native.loading import load_rank
from framework_native.models.adapter import read_adapter
from framework_native.models.sources import new_weights, open_model
from framework_native.options import NativeOptions
from framework_native.parallel.ranks import start_ranks
from framework_native.placement import choose_gpu
from framework_native.scheduling.cache_layout import NO_BLOCK, Paged
from framework_native.scheduling.plan import Chunk, Embedded, StepPlan, embedded_within

SMALL = {"block_size": 16, "num_blocks": 12, "max_num_seqs": 4, "max_num_batched_tokens": 128}
_BLOCKS_EACH = 3
_RULES = SamplingRules(temperature=0, logprobs_mode="raw", top_logprobs=3, hidden_states=True)


class Driver:
    def __init__(self, model, **given):
        self.options = options = NativeOptions(**SMALL | given)
        source = open_model(model, options)
        self.architecture = source.architecture
        blueprint = Blueprint(
            name=source.name,
            architecture=source.architecture,
            weights=source.weights,
            options=options,
            context=16 * _BLOCKS_EACH,
            gpu=choose_gpu(options),
        )
        self.runner, self.loaded = (load_rank if options.tensor_parallel_size == 1 else start_ranks)(blueprint)

    def update(self, given):
        return self.runner.update_weights(new_weights(given, self.architecture, self.options))

    def load_adapter(self, folder):
        adapter = read_adapter(folder, self.architecture)
        self.runner.load_adapter(adapter)
        return adapter.digest

    def tables(self, index, start, end):
        """For a chunk of the text with this number. Each has its own blocks in every group, and one state."""
        groups, tables = self.loaded.cache.groups, []
        counts = [_BLOCKS_EACH if isinstance(group.spec, Paged) else 1 for group in groups]
        first = index * sum(count * group.units for count, group in zip(counts, groups, strict=True))
        for count, group in zip(counts, groups, strict=True):
            if isinstance(group.spec, Paged):
                tables.append([first + block * group.units for block in range(count)])
            else:
                tables.append([first if start else NO_BLOCK, *[NO_BLOCK] * (end - start - 1), first])
            first += count * group.units
        return tables

    def run(self, *texts):
        """A text is its ids, or a dict with `ids` and a chunk's other fields. All but its last token run in one step,
        and that token in the next. Returns the token drawn after each step, for each text."""
        texts = [text if isinstance(text, dict) else {"ids": text} for text in texts]
        steps = []
        for is_last in (False, True):
            plan = StepPlan()
            for index, text in enumerate(texts):
                last = len(text["ids"]) - 1
                start, end = (last, last + 1) if is_last else (0, last)
                embedded = embedded_within(text.get("embedded", ()), start, end)
                plan.chunks.append(
                    Chunk(start, text["ids"][start:end], self.tables(index, start, end), embedded, text.get("adapter"))
                )
                plan.logit_rows.append(sum(len(chunk.tokens) for chunk in plan.chunks) - 1)
            steps.append(self.runner.start(plan, [_RULES.draw(row, 0, []) for row in range(len(texts))])())
        return list(zip(*steps, strict=True))


@contextlib.contextmanager
def driver(model, **options):
    made = Driver(model, **options)
    try:
        yield made
    finally:
        made.runner.close()


def assert_like(model, tokens, text, tolerance=1e-3):
    """The logprobs and hidden states from `Driver.run`, beside transformers'."""
    text = text if isinstance(text, dict) else {"ids": text}
    table = model.get_input_embeddings()
    with torch.no_grad():
        rows = table(torch.tensor(text["ids"]).clamp(max=table.num_embeddings - 1))
        for position, vectors in text.get("embedded", ()):
            rows[position : position + len(vectors)] = torch.from_numpy(vectors)
        output = model(inputs_embeds=rows[None], output_hidden_states=True)
    for token, logits, state in zip(tokens, output.logits[0, -2:], output.hidden_states[-1][0, -2:], strict=True):
        ids, logprobs = zip(*token.top, strict=True)
        torch.testing.assert_close(torch.tensor(logprobs), logits.log_softmax(-1)[list(ids)], atol=tolerance, rtol=0)
        torch.testing.assert_close(torch.tensor(token.hidden), state, atol=tolerance, rtol=0)


def eventful_life(folder, model, targets, **options):
    """Takes a runner through all that can change it. Returns its answers, and for each transformers' model and text."""
    second = tiny.nudged(model)
    adapted = tiny.random_adapter(folder, second, target_modules=targets)
    with driver(model, **options) as native:
        native.runner.sleep()
        native.runner.release_weights()
        digest = native.load_adapter(folder)
        native.update(second.state_dict())
        with pytest.raises(InvalidRequestError, match="unknown tensor"):
            native.update(model.state_dict() | {"more": torch.ones(1)})
        native.runner.wake()
        pictured = {"ids": tiny.random_ids(5), "embedded": [Embedded(1, tiny.random_vectors(2))]}
        texts = [pictured, {"ids": tiny.random_ids(4), "adapter": digest}]
        return native.run(*texts), [(second, texts[0]), (adapted, texts[1])]
