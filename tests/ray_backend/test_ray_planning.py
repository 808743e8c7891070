import pydantic
import pytest
from scripted import ScriptedEngine

from framework import Capabilities, InferRequest, InvalidRequestError, LoadError, load_engine
from framework.backend import EngineOptions, Token
from framework.pipeline.prepare.preparer import TokenPreparer

pytest.importorskip("ray")

from framework_ray.changes import Change, History, weights_change
from framework_ray.options import RayOptions
from framework_ray.placement import place
from framework_ray.relay import Relayed
from framework_ray.routing import Prefixes
from framework_ray.wire import pack_text, unpack

GPUS = [{"CPU": 0}, {"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 3}]


@pytest.mark.parametrize(
    ("options", "replicas", "gpus"),
    [
        ({}, 7, 1),
        ({"tensor_parallel_size": 2}, 3, 2),
        ({"gpus_per_replica": 0.5}, 14, 0.5),
        ({"device": "cpu"}, 2, 0),
        ({"device": "cpu", "cpus_per_replica": 8}, 3, 0),
        ({"replicas": 2}, 2, 1),
    ],
)
def test_replicas_fill_the_cluster_unless_told_otherwise(options, replicas, gpus):
    placement = place(RayOptions.split(options), GPUS, may_grow=False)
    assert (placement.replicas, placement.gpus) == (replicas, gpus)


def test_too_many_replicas_are_refused_only_where_no_node_can_come(caplog):
    with pytest.raises(LoadError, match="room for 7 of 8"):
        place(RayOptions(replicas=8), GPUS, may_grow=False)
    assert place(RayOptions(replicas=8), GPUS, may_grow=True).replicas == 8 and "waiting" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 0}, "replicas"),
        ({"num_replicas": 2}, "did you mean 'replicas'"),
        ({"inner_backend": "ray"}, "cannot be ray"),
        ({"inner_backend": "nativ"}, "did you mean 'native'"),
        ({"dtype": "float32", "inner_options": {"dtype": "auto"}}, "twice"),
        ({"gpus_per_replica": 1.5}, "whole number"),
        ({"generation_config": "odd"}, "generation_config"),
    ],
)
def test_a_mistake_is_refused_before_ray_starts(monkeypatch, options, message):
    monkeypatch.setattr("framework_ray.engine.connected", None)
    with pytest.raises(InvalidRequestError, match=message):
        load_engine("any", "ray", **options)


def test_a_shared_prefix_spills_over_once_its_replica_is_behind():
    warm, cold, keys = Prefixes(), Prefixes(), list(range(20))
    warm.add(keys)
    assert warm.cost(keys, load=4) < cold.cost(keys, load=0) < warm.cost(keys, load=6)


def test_the_history_keeps_only_what_a_new_replica_needs():
    history = History()
    for number, names in enumerate(["ab", "c", "a", "c", "b", "b"]):
        history.add(Change("update_weights", (number,), frozenset(names)))
    assert ([change.arguments[0] for change in history.changes], history.updates) == ([2, 3, 5], 6)
    history.add(whole := weights_change("owner/model"))
    assert history.changes == [whole]


def test_an_image_models_text_can_be_sent_to_the_engine_in_front(tmp_path):
    seeing = pytest.importorskip("seeing")
    seeing.save_seeing_model(tmp_path, "llava")
    with load_engine(tmp_path, "native") as engine:
        request = {"messages": [{"role": "user", "content": "Hi"}], "images": [seeing.drawn("red")]}
        expected, text = engine.tokenize(request), unpack(pack_text(engine.model_text))
    assert TokenPreparer(text, EngineOptions(), None).encoder.encode(InferRequest(**request))[0] == expected


def test_a_restarted_replicas_stream_ends_with_the_engines_weight_version():
    replica = ScriptedEngine()
    handle = replica.submit("Hi", {"max_tokens": 1})
    (generation,) = replica.generations
    generation.weight_version = 1  # it took three updates in one step
    generation.emit(0, Token(70))
    relayed = Relayed(generation.request, "script")
    relayed.take_chunk(*handle)
    relayed.take_response(handle.result(), lag=2)
    assert relayed.chunk(0).weight_version == relayed.response().weight_version == 3


class Count(pydantic.RootModel[int]):
    pass


def test_an_answer_that_only_its_class_refuses_does_not_end_with_stop():
    class Never(Count):
        def model_post_init(self, context):
            raise ValueError("too many")

    engine = ScriptedEngine("123", capabilities=Capabilities.steered())
    relayed = Relayed(engine.preparer.prepare("Hi", {"json_schema": Never}), "script")
    order = unpack(relayed.order)
    chunks = list(handle := engine.submit(order.request, order.config))
    for chunk in chunks:
        relayed.take_chunk(chunk)
    relayed.take_response(handle.result(), lag=0)
    (choice,) = relayed.response().choices
    assert choice.finish_reason == relayed.chunk(len(chunks) - 1).choices[0].finish_reason == "content_filter"
    assert "too many" in choice.message.parse_error


@pytest.mark.parametrize(("stop", "parsed"), [([], Count(123)), (["3"], None)], ids=["whole", "cut"])
def test_a_class_is_parsed_here_unless_a_stop_cut_the_answer(stop, parsed):
    """What the stop leaves, 12, would parse too."""
    engine = ScriptedEngine("123", capabilities=Capabilities.steered())
    config = {"json_schema": Count, "stop": stop}
    relayed = Relayed(engine.preparer.prepare("Hi", config), "script")
    order = unpack(relayed.order)
    assert isinstance(order.config.json_schema, dict)
    relayed.take_response(engine.submit(order.request, order.config).result(), lag=0)
    message = relayed.response().choices[0].message
    assert message == engine.submit("Hi", config).result().choices[0].message
    assert (message.parsed, "cut the answer" in (message.parse_error or "")) == (parsed, bool(stop))
