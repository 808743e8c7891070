import re
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from answering import by_sample
from scripted import ScriptedEngine

from framework import EngineError, InvalidRequestError, hookimpl
from framework.plugins import discovery
from framework_scaffolding import BestOfN, Controller, Generate, MajorityVote, ScaffoldingLlm, StepBeamSearch
from framework_scaffolding.specs import parse_spec

SPECS = {
    "majority-vote": MajorityVote(),
    " majority-vote: n = 3, early-stop=true ": MajorityVote(n=3, early_stop=True),
    r"majority-vote:pattern=is (\d{1,3})\),n=2": MajorityVote(pattern=r"is (\d{1,3})\)", n=2),
    r'step-beam-search:separator=",\n"': StepBeamSearch(separator=",\n"),
    "best-of-n:sampler=(majority-vote:n=3,extract=boxed),n=2": BestOfN(sampler=MajorityVote(n=3, extract="boxed"), n=2),
    'best-of-n:reward_model=a/b,reward_options={"label": "x,y"}': BestOfN(
        reward_model="a/b", reward_options={"label": "x,y"}
    ),
}
MISTAKES = {
    "majority_vot": "did you mean 'majority-vote'",
    "majority-vote:m=3": "majority-vote: unknown argument 'm'",
    "majority-vote:8": "takes NAME=VALUE",
    "majority-vote:n=0": "n: input should be greater",
    "majority-vote:n=2,n=3": "given n twice",
    "majority-vote:extract=box": "did you mean 'boxed'",
    "majority-vote:pattern=*": "not a regular expression",
    "best-of-n:score=jugde": "did you mean 'judge'",
    "best-of-n:score=reward": "needs reward_model",
    "best-of-n:score=likelihood,reward_model=x": "reward_model applies only with score=reward",
    "best-of-n:score=no_such_module:f": "cannot import",
    "best-of-n:sampler=(plain": "unmatched bracket",
    "best-of-n:sampler=" + "(" * 9: "nests more than 8",
    "tool-loop": "tools: field required",
}


@pytest.mark.parametrize("spec", SPECS)
def test_a_spec_makes_its_controller(spec):
    assert parse_spec(spec) == SPECS[spec]


@pytest.mark.parametrize("spec", MISTAKES)
def test_a_bad_spec_is_named(spec):
    with pytest.raises(InvalidRequestError, match=MISTAKES[spec]):
        ScaffoldingLlm(spec, ScriptedEngine())


class Shout(Controller):
    name = "shout"
    marks: int = 1

    def process(self, request, config):
        return (yield Generate(request, config)).text.upper() + "!" * self.marks


class Plugin:
    @staticmethod
    @hookimpl
    def register_controllers(register):
        register(Shout)


def test_a_plugin_registers_a_controller(monkeypatch):
    monkeypatch.setattr(EntryPoint, "load", lambda self: Plugin)
    monkeypatch.setattr(discovery, "installed_plugins", lambda: discovery.Plugins([EntryPoint("mine", "mine", "")]))
    with ScaffoldingLlm("shout:marks=2", ScriptedEngine("hello")) as llm:
        assert llm.generate("Hi").text == "HELLO!!"
        assert (llm.info.controller, llm.info.controller_arguments) == ("shout", {"marks": 2})


def test_listing_the_backends_loads_no_controller():
    code = """import framework, sys
print('controller' in framework.list_backends(), 'framework.contract.requests' in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


def test_a_judge_is_loaded_and_closed_and_its_key_is_not_shown(monkeypatch):
    judge = ScriptedEngine("Yes")
    monkeypatch.setattr("framework_scaffolding.controllers.scoring.load_engine", lambda model, **options: judge)
    with ScaffoldingLlm('best-of-n:n=1,judge_model=big,judge_options={"api_key": "hush"}', ScriptedEngine("1")) as llm:
        roles = llm.generate("Hi").task_collections["tokens"]["by_role"]
        assert "big" in repr(roles) and "hush" not in repr((roles, llm.info))
    with pytest.raises(EngineError, match="closed"):
        judge.submit("Hi")


def test_the_controller_in_the_docs_is_short_and_works():
    page = (Path(__file__).parents[2] / "docs/controllers.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class Revise" in block)
    assert len(code.splitlines()) < 30
    names = {"__name__": "example", "engine": by_sample("a long draft", "short", "revised")}
    exec(code, names)
    assert "short</s><|turn|>user: Check" in names["engine"].generations[-1].request.prompt_text
    assert names["response"].text == "revised"
