"""Models in memory, weights that change, and a cache that gives its memory back."""

import copy

import psutil
import pytest
import tiny
import torch
from runners import driver

from framework import InvalidRequestError, UnsupportedError
from framework_native.scheduling.plan import Chunk, StepPlan

IDS = tiny.random_ids(20)
QUERY = "model.layers.0.self_attn.q_proj.weight"
MODELS = [
    ("qwen3", {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True}),
    ("llama", {"mlp_bias": True}),
    ("gpt2", {}),
    *((family, tiny.DISTINCTIVE[family]) for family in ("gemma3_text", "phi3", "mixtral", "lfm2")),
]


def fresh(model, **options):
    with driver(model, **options) as native:
        return native.run(IDS)


def test_a_model_in_memory_is_copied_and_equals_its_checkpoint(model, folder):
    own = copy.deepcopy(model)
    for kernels in ("auto", "reference"):
        own.load_state_dict(model.state_dict())
        with driver(torch.nn.DataParallel(own), kernels=kernels) as native:
            own.load_state_dict(tiny.nudged(model).state_dict())
            assert native.run(IDS) == fresh(folder, kernels=kernels)


def test_models_that_cannot_be_copied_are_refused(model):
    class Changed(type(model)):
        pass

    with pytest.raises(UnsupportedError, match="Changed is not transformers'"):
        fresh(Changed(model.config))
    with pytest.raises(UnsupportedError, match="meta device"):
        fresh(copy.deepcopy(model).to("meta"))
    with pytest.raises(InvalidRequestError, match="a transformers model, not 7"):
        fresh(7)


@pytest.mark.parametrize(
    ("kernels", "dtype"), [("auto", "float32"), ("auto", "bfloat16"), ("reference", "float32")], ids=str
)
@pytest.mark.parametrize(("family", "settings"), MODELS, ids=[family for family, _ in MODELS])
def test_an_update_equals_a_fresh_load(family, settings, kernels, dtype):
    first = tiny.random_model(family, **settings)
    second, options = tiny.nudged(first), {"kernels": kernels, "dtype": dtype}
    with driver(first.bfloat16(), **options) as native:
        before = native.run(IDS)
        grown = native.update(second.state_dict())
        assert before != native.run(IDS) == fresh(second, **options)
        with driver(second, **options) as other:
            assert native.loaded.weight_bytes + grown == other.loaded.weight_bytes
        assert native.update((f"module._orig_mod.{name}", each) for name, each in first.named_parameters()) == 0
        assert native.run(IDS) == before


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("given", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_subset_in_any_dtype_leaves_the_rest_as_it_was(stored, given):
    model = tiny.random_model(tie_word_embeddings=True).to(stored)
    other = tiny.nudged(model.float()).to(given).state_dict()
    names = ["lm_head.weight", "model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.up_proj.weight"]
    with driver(model.to(stored), dtype="float32") as native:
        native.update({name: other[name] for name in names})
        for name in names:
            model.float().get_parameter(name).data.copy_(other[name])
        assert native.run(IDS) == fresh(model)


def test_an_update_from_a_folder_or_a_model_of_the_same_kind(model, folder, tmp_path):
    with driver(tiny.nudged(model)) as native:
        native.update(folder)
        assert native.run(IDS) == fresh(model)
        native.update(tiny.nudged(model, 2))
        assert native.run(IDS) == fresh(tiny.nudged(model, 2))
        tiny.edit_config(tiny.save(tmp_path), rms_norm_eps=0.1)
        with pytest.raises(InvalidRequestError, match=r"another model .* norm_epsilon"):
            native.update(tmp_path)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"model.norm.wieght": torch.ones(48)}, InvalidRequestError, "'model.norm.wieght'; did you mean"),
        ({"model.norm.weight": torch.ones(49)}, InvalidRequestError, r"is \(49,\), but the model's is \(48,\)"),
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, UnsupportedError, "norm.weight is torch.int8"),
        ({"model.norm.weight": torch.ones(48, device="meta")}, UnsupportedError, "meta device"),
        ({"model.norm.weight": [1.0] * 48}, InvalidRequestError, "pairs of a name and a tensor"),
        ({"norm.weight": torch.ones(48)}, InvalidRequestError, "twice"),
        ({"lm_head.weight": torch.ones(tiny.VOCAB, 48)}, InvalidRequestError, "tied"),
        ({f"base_model.model.{QUERY}": torch.ones(48, 48)}, UnsupportedError, "give the model"),
    ],
)
def test_one_bad_tensor_changes_nothing(bad, error, message):
    model = tiny.random_model(tie_word_embeddings=True)
    with driver(model) as native:
        before = native.run(IDS)
        with pytest.raises(error, match=message):
            native.update(tiny.nudged(model).state_dict() | bad)
        assert native.run(IDS) == before


def test_experts_come_stacked_from_memory_and_one_by_one_from_files(tmp_path):
    model = tiny.distinctive_model("mixtral")
    with driver(tiny.nudged(model)) as native:
        native.update(tiny.save(tmp_path, model))
        assert native.run(IDS) == fresh(model)
        name = "model.layers.0.mlp.experts.down_proj"
        with pytest.raises(InvalidRequestError, match=r"is \(2, 48, 72\), but the model's is \(3, 48, 72\)"):
            native.update({name: model.state_dict()[name][:2]})


def test_a_tied_head_that_the_checkpoint_untied_is_never_left_behind():
    tied, untied = (tiny.random_model(tie_word_embeddings=True) for _ in range(2))
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight * 2)
    with driver(untied) as native:
        with pytest.raises(InvalidRequestError, match="give both"):
            native.update(tied.named_parameters())
        assert native.run(IDS) != fresh(tied)
        native.update(tied)
        assert native.run(IDS) == fresh(tied)


def test_an_iterator_that_was_used_up_is_refused(model):
    with driver(model) as native:
        native.update(pairs := model.named_parameters())
        with pytest.raises(InvalidRequestError, match="no weights"):
            native.update(pairs)


def test_auto_never_rounds_new_weights(model):
    with driver(copy.deepcopy(model).bfloat16()) as native:
        if native.loaded.dtype == torch.float32:  # this processor has no bf16 dot products
            native.update(model)
            assert native.run(IDS) == fresh(model)
        else:
            with pytest.raises(InvalidRequestError, match=r"would round; load it with dtype=float32"):
                native.update(model)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_sleep_returns_the_memory_of_the_blocks_that_were_used(model, kernels):
    blocks, process = 8000, psutil.Process()
    with driver(model, kernels=kernels, num_blocks=blocks) as native:
        before = native.run(IDS)
        native.runner.start(StepPlan([Chunk(0, [5], [[0]])], [], [(0, 0, block) for block in range(1, blocks)]), [])
        awake = process.memory_info().rss
        native.runner.sleep()
        assert awake - process.memory_info().rss > 0.8 * native.loaded.cache.total_bytes
        native.runner.wake()
        assert native.run(IDS) == before


def test_releasing_the_weights_returns_their_memory():
    model, process = tiny.random_model(vocab_size=60_000), psutil.Process()
    with driver(model) as native:
        before = native.run(IDS)
        native.runner.sleep()
        awake = process.memory_info().rss
        native.runner.release_weights()
        assert awake - process.memory_info().rss > 0.8 * native.loaded.weight_bytes
        native.update(model)
        native.runner.wake()
        assert native.run(IDS) == before
