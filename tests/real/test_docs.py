import re
from pathlib import Path

import pytest

from framework import RequestConfig
from framework_native.options import NativeOptions

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    exec(compile("\n".join(EXAMPLE.findall(page.read_text())), page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize(("page", "model"), [("contract.md", RequestConfig), ("backends.md", NativeOptions)])
def test_every_field_has_a_row(page, model):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in model.model_fields if f"| `{name}` |" not in text] == []
