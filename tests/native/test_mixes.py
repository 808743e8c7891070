"""Features together: in a crowd each request gets the bits that it gets alone on a plain engine, or is refused."""

import contextlib
import random
import re

import pytest
import tiny
from ahead import running_ahead
from checks import bits, is_idle, one
from schemas import DIGIT, record
from seeing import asking, drawn, save_seeing_model
from vision_families import SETTINGS, save_family

from framework import InferRequest, InvalidRequestError, UnsupportedError, load_engine

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} in <tool_call>;{% endfor %}"
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{% endfor %}:{{ tail }}"
)
LEADS = ["", "good night good night good night ", "The blue river, the green river, the blue river. "]
IMAGES = [drawn("red", (16, 16)), drawn("blue", (16, 16)), drawn("green", (10, 40))]
TOOLS = [{"name": "set", "parameters": record(to=DIGIT)}, {"name": "ping"}]
CONTEXT = 256  # and the whole of a crowded pool
A, B = tiny.byte_tokenizer().encode("ab")
PLAIN = {"speculative": "off", "enable_prefix_caching": False, "enable_jump_forward": False, "max_num_seqs": 1}


def favour_by_length(output, logits):
    logits[A + len(output) % 3] += 4


# Each line is one feature: the chance that a request has it, and its variants.
CONFIG_FEATURES = [
    (0.6, [{"logit_bias": {A: 9, B: 9}}]),  # a random model repeats itself, and is guessed, only among few tokens
    (0.4, [{"temperature": 0}, {"temperature": 0.6, "top_p": 0.9}, {"top_k": 5, "min_p": 0.05}]),
    (0.2, [{"repetition_penalty": 1.1}, {"frequency_penalty": 0.05, "presence_penalty": 0.2}]),
    (0.3, [{"n": 2}, {"n": 3}]),
    (0.6, [{"logprobs": True}, {"top_logprobs": 2}, {"logprobs": True, "logprobs_mode": "processed"}]),
    (0.2, [{"prompt_logprobs": 1}, {"prompt_logprobs": 0, "prompt_logprobs_start": 2}]),
    (0.1, [{"return_hidden_states": True}]),
    (0.25, [{"stop": ["abb", "t b"]}, {"stop": "aaa", "include_stop_str_in_output": True}, {"stop_token_ids": [B]}]),
    (0.1, [{"min_tokens": 9}, {"ignore_eos": True}]),
    (0.3, [{"regex": "(good night [ab]){2}"}, {"json_schema": record(a=DIGIT)}, {"choices": ["a river", "blue"]}]),
    (0.2, [{"thinking_token_budget": 0}, {"thinking_token_budget": 4}]),
    (0.1, [{"logits_processors": [favour_by_length]}]),
    (0.15, [{"best_of": 4}, {"num_beams": 3, "logit_bias": {}, "max_tokens": 9}]),
    (0.05, [{"max_tokens": 0}, {"max_tokens": 1}]),
]
REQUEST_FEATURES = [
    (0.4, [{"adapter": "one"}, {"adapter": "two"}]),
    (0.3, [{"images": IMAGES[:1]}, {"images": IMAGES[1:2]}, {"images": IMAGES[::2]}]),
    (0.3, [{"chat_template_kwargs": {"tail": "<think>"}}]),
    (0.1, [{"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}]),
]


def some(features, chance):
    variants = [chance.choice(variants) for share, variants in features if chance.random() < share]
    return {name: value for variant in variants for name, value in variant.items()}


def random_job(chance, **given):
    fields = some(REQUEST_FEATURES, chance) | given
    text = chance.choice(LEADS) + "<image>" * len(fields.get("images", ())) + chance.choice(["Why?", "abab ab"])
    config = {"seed": chance.randrange(99), "max_tokens": chance.randint(10, 40), **some(CONFIG_FEATURES, chance)}
    return InferRequest([{"role": "user", "content": text}], **fields), config


def random_crowding(chance):
    block_size = chance.choice([1, 4, 16])
    return {
        "block_size": block_size,
        "num_blocks": CONTEXT // block_size,
        "max_num_batched_tokens": chance.choice([7, 37, 512]),
        "max_num_seqs": chance.choice([3, 256, 256]),
        "threads": chance.choice([1, 2]),
    }


class Stage:
    """One model that sees, thinks and calls tools, with two adapters, a draft and other weights."""

    def __init__(self, folder):
        self.folder = folder
        model, processor = save_seeing_model(folder / "model", "idefics3")
        for seed, name in enumerate(("one", "two")):
            tiny.random_adapter(folder / name, model, seed, target_modules=r".*text_model.*_proj")
        small = tiny.random_model(vocab_size=len(processor.tokenizer), num_hidden_layers=1, hidden_size=8)
        self.draft = tiny.save(folder / "draft", small, processor.tokenizer)
        self.weights = [model.state_dict(), tiny.nudged(model, 2).state_dict()]

    def engine(self, **options):
        engine = load_engine(self.folder / "model", "native", chat_template=TEMPLATE, max_model_len=CONTEXT, **options)
        for name in ("one", "two"):
            engine.load_adapter(name, self.folder / name)
        return engine


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("mixes"))


def start(engine, request, config):
    """A handle, or the words of a refusal."""
    try:
        return engine.submit(request, config)
    except (InvalidRequestError, UnsupportedError) as refusal:
        assert any(name in str(refusal) for name in config), "a refusal names an option"
        return str(refusal)


def outcome(started):
    if isinstance(started, str):
        return started
    response = started.result(60)
    return bits(response), response.prompt_logprobs, response.weight_version


def assert_honoured(engine, request, handle):
    response = handle.result()
    config, chunks = response.config, [chunk.choices[0] for chunk in handle]
    for choice in response.choices:
        text = choice.message.content
        assert "".join(each.delta.content or "" for each in chunks if each.index == choice.index) == text
        assert config.include_stop_str_in_output or config.min_tokens or not any(map(text.count, config.stop))
        if choice.finish_reason == "stop" and choice.stop_reason is None:
            assert config.regex is None or re.fullmatch(config.regex, text)
            assert config.choices is None or text in config.choices
            assert config.json_schema is None or choice.message.parsed["a"] in range(10)
    if config.logprobs and config.logprobs_mode == "raw" and config.max_tokens:
        rollouts = [(request, choice.token_ids) for choice in response.choices]
        scores = engine.score(rollouts, top_logprobs=config.top_logprobs)
        assert [[(each.logprob, len(each.top_logprobs)) for each in score.tokens] for score in scores] == [
            [(each.logprob, len(each.top_logprobs)) for each in choice.logprobs.content] for choice in response.choices
        ]


def check_mix(stage, seed, way):
    """Returns the crowded engine's stats."""
    chance = random.Random(f"{way} {seed}")
    arithmetic = [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}][seed % 3]
    crowding = random_crowding(chance) | {"speculative": {"draft": stage.draft, "ahead": "off"}.get(way, way)}
    jobs = [random_job(chance) for _ in range(14)]
    look_alikes = [random_job(random.Random(seed), images=[image]) for image in IMAGES[:2]]  # the same ids
    with running_ahead() if way == "ahead" else contextlib.nullcontext():
        crowded = stage.engine(**arithmetic, **crowding)
    with crowded, stage.engine(**arithmetic, **PLAIN, threads=1) as plain:
        for weights in stage.weights:
            assert plain.update_weights(weights) == crowded.update_weights(weights)
            chance.shuffle(jobs)
            # Guesses need a quiet moment, and preemption a busy one.
            for group in (look_alikes, jobs[:2], jobs[2:]):
                doomed = crowded.submit(group[0][0], {"n": 2, "seed": 0})
                started = [start(crowded, *job) for job in group]
                next(iter(doomed))
                doomed.cancel()
                for (request, config), each in zip(group, started, strict=True):
                    assert outcome(each) == outcome(start(plain, request, config)), (config, arithmetic, crowding)
                    if not isinstance(each, str):
                        assert_honoured(crowded, request, each)
        assert is_idle(crowded)
        return crowded.stats()


@pytest.mark.parametrize("way", ["ngram", "draft", "ahead"])
def test_a_mix_of_features_gives_each_request_its_own_bits(stage, way):
    runs = [check_mix(stage, seed, way) for seed in range(3)]
    assert any(stats.preemptions for stats in runs)
    assert any(stats.accepted_tokens for stats in runs) == (way != "ahead")


def test_steering_an_images_last_token_reaches_no_other_request_through_its_earlier_blocks(tmp_path, monkeypatch):
    # The first layer is steered, the second spreads that over the image, and the third caches it.
    text, tower = SETTINGS["gemma3"]
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    monkeypatch.setitem(SETTINGS, "gemma3", (text | layers, tower))
    model, _ = save_family(tmp_path, "gemma3")
    request = InferRequest(asking("Is ", IMAGES[0], " red?")[0], images=IMAGES[:1])
    plain, in_order = {"temperature": 0, "max_tokens": 3, "logprobs": True}, []
    with load_engine(tmp_path, "native", block_size=4, threads=1) as engine:
        prompt = one(engine, request, **plain).prompt_token_ids
        last = max(position for position, token in enumerate(prompt) if token == model.config.image_token_id)
        steered = plain | {"steering": [{"vector": tiny.random_vectors(1)[0] * 9, "layers": [0], "positions": [last]}]}
        for configs in ([plain, steered], [steered, plain]):
            engine.flush_cache()
            in_order.append([bits(one(engine, request, **config)) for config in configs])
    assert in_order[0] == in_order[1][::-1] != in_order[1]
