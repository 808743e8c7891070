"""The examples fenced as `python`, as they stand. tests/docs has the others."""

import pytest
from manual import PAGES, examples, pages_with

from framework import RequestConfig
from framework_native.options import NativeOptions


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_examples_run(page):
    exec(compile("\n".join(examples(page, "python")), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize(("page", "model"), [("contract.md", RequestConfig), ("backends.md", NativeOptions)])
def test_every_field_has_a_row(page, model):
    text = PAGES[page].read_text()
    assert [name for name in model.model_fields if f"| `{name}` |" not in text] == []
