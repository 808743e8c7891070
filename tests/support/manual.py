"""The pages of the manual, and their fenced examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def examples(page, language):
    return [code for named, code in _FENCE.findall(PAGES[page].read_text()) if named == language]


def pages_with(language):
    return [page for page in PAGES if examples(page, language)]


def prose(path):
    return _FENCE.sub("", path.read_text())
