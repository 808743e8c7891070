import re

import pytest
from manual import PAGES, ROOT, prose


def links(path):
    """Those within the repository, each as a file and an anchor."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(path)))
    parts = [target.partition("#") for target in targets if not target.startswith("https://")]
    return [((path.parent / file).resolve() if file else path, anchor) for file, _, anchor in parts]


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = [(to, at) for to, at in links(PAGES[page]) if not to.exists() or (at and at not in anchors(to))]
    assert broken == []


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_that_it_names_exist(page):
    named = re.findall(r"`((?:backends|benchmarks|docs|framework|plugins|scripts|tests)/[\w./-]*)", prose(PAGES[page]))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    readme = PAGES["README.md"]
    assert {page.resolve() for page in PAGES.values() if page != readme} <= {to for to, _ in links(readme)}
