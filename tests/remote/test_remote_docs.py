"""docs/remote.md. Its examples need servers, so they are fenced as `py` and run here."""

import re
from pathlib import Path

from mock_sglang import MockSGLang

from framework.apps.cli.backends import backends
from framework_remote.options import OpenAIOptions

PAGE = (Path(__file__).parents[2] / "docs/remote.md").read_text()


def test_the_tables_are_the_commands(capsys):
    backends(markdown=True)
    assert PAGE.split("<!-- capabilities -->\n")[1] == capsys.readouterr().out, "paste in `backends --markdown`"


def test_every_option_is_described():
    assert [name for name in OpenAIOptions.model_fields if f"`{name}`" not in PAGE] == []


def test_the_examples_run(folder, keep, hosted):
    sglang = keep(MockSGLang(folder))
    code = "\n".join(re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL))
    here = {"http://localhost:30000": sglang.url, "http://localhost:8000": hosted.url}
    code = re.sub(r"http://localhost:\d+", lambda url: here[url[0]], code)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder)), {})
    assert sglang.bodies("/generate") and hosted.bodies("/v1/chat/completions")
