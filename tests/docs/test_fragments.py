"""The examples fenced as `py`, on tiny models. A fixture named after a page gives the names that it leaves out."""

from unittest import mock

import pytest
import tiny
import transformers
from manual import examples, pages_with
from scripted import ScriptedEngine

import framework
from framework import InferRequest, load_engine

RUN_ELSEWHERE = {"models.md", "remote.md"}  # by tests/native/test_family_plugin.py and tests/remote/test_remote_docs.py
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("page", [page for page in pages_with("py") if page not in RUN_ELSEWHERE])
def test_the_fragments_run(page, readers_folder, request):
    name = page.removesuffix(".md").replace("-", "_") + "_page"
    names = {"load_engine": load_engine, "InferRequest": InferRequest, "hookimpl": framework.hookimpl}
    names |= request.getfixturevalue(name) if name in globals() else {}
    exec(compile("\n".join(examples(page, "py")), page, "exec"), names)
    if isinstance(names.get("engine"), framework.InferEngine):
        names["engine"].close()


@pytest.fixture
def controllers_page():
    return {"model": SMALL}


@pytest.fixture
def images_page():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    if getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("this transformers loads no Idefics3 processor without torchvision")
    with load_engine(name) as engine:
        yield {"engine": engine, "name": name, "AutoProcessor": transformers.AutoProcessor}


@pytest.fixture
def lm_eval_page():
    """Its task needs a download, so only the call's arguments are checked."""
    with mock.patch.object(pytest.importorskip("lm_eval"), "simple_evaluate", autospec=True) as evaluate:
        yield {}
    evaluate.assert_called_once()


@pytest.fixture
def ray_page():
    """It needs a cluster, so the options are checked and the replicas' backend runs here."""
    from framework_ray.options import RayOptions

    def load_replica(model, backend, **options):
        own = RayOptions(**{name: options.pop(name) for name in list(options) if name in RayOptions.model_fields})
        return load_engine(model, own.inner_backend, **options | {"tensor_parallel_size": 1})

    return {"load_engine": load_replica, "model": SMALL, "requests": ["Hi"], "config": {"max_tokens": 2}}


@pytest.fixture
def server_page(monkeypatch):
    from fastapi.testclient import TestClient

    def ask_once(app):
        body, key = {"messages": MESSAGES, "max_tokens": 2}, {"authorization": "Bearer sesame"}
        assert TestClient(app).post("/v1/chat/completions", json=body, headers=key).status_code == 200

    monkeypatch.setattr("uvicorn.run", ask_once)
    return {}


@pytest.fixture
def structured_page():
    return {"transformers": transformers}


@pytest.fixture
def tools_page(capsys):
    call = '<tool_call>{"name": "set_timer", "arguments": {"minutes": 1}}</tool_call>'
    template = "{% if tools %}<tool_call>{{ tools[0].function.name }}{% endif %}" + tiny.TEMPLATE
    yield {"engine": ScriptedEngine(call, tiny.byte_tokenizer(template=template))}
    assert "set_timer" in capsys.readouterr().out


@pytest.fixture
def training_page():
    model = tiny.random_model(max_position_embeddings=64)
    tiny.random_adapter("path/to/peft/folder", model)
    given = {"model": model, "tokenizer": tiny.byte_tokenizer(), "prompts": ["Hi"], "messages": MESSAGES}
    return given | {"train": lambda model, responses: None}


@pytest.fixture
def trl_page():
    import trl_runs

    return {"reward": trl_runs.Recorder(), "dataset": trl_runs.datasets.Dataset.from_dict({"prompt": ["Hi", "Ho"]})}
