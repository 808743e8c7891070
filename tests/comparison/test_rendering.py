from html.parser import HTMLParser

import pytest
from scripted import ScriptedEngine
from toy import ToyEngine, with_logits

from framework import InferRequest, compare

HOSTILE = '"><script>alert(1)</script>\x1b[2J\u202e{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def hostile():
    engines = [ScriptedEngine(HOSTILE), ScriptedEngine("\x07" + HOSTILE)]
    engines[0].info = engines[0].info.model_copy(update={"model": HOSTILE, "backend": HOSTILE, "api_key": "sk-secret"})
    return compare(*engines, [InferRequest(prompt=HOSTILE, id=HOSTILE)])


def test_text_stays_text_on_the_page(hostile):
    page = Page(hostile.html())
    assert {tag for tag, _ in page.tags} <= {
        *("html", "head", "meta", "title", "style", "body", "h1", "h2", "h3", "p", "b", "br", "div", "span"),
        *("section", "table", "tr", "th", "td", "a"),
    }
    assert all(attributes["href"].startswith("#") for tag, attributes in page.tags if tag == "a")
    assert '"><script>alert(1)</script>\\x1b[2J\\u202e{{ 7*7 }}' in page.text


def test_no_output_holds_a_control_character_or_a_backends_own_fields(hostile):
    for output in (str(hostile), hostile.html()):
        assert output.replace("\n", "").isprintable()
    assert all("sk-secret" not in output for output in (str(hostile), hostile.html(), hostile.model_dump_json()))


def test_tokens_are_shaded_by_their_difference():
    def bumped(logits, tokens):
        logits[logits.argmax()] += {3: 0.002, 4: 0.02, 5: 0.2, 6: 5}.get(len(tokens), 0)
        return logits

    engines = ToyEngine(), ToyEngine(with_logits(bumped))
    comparison = compare(*engines, [InferRequest(prompt="Hi")], {"max_tokens": 5}, tolerance=0.06)
    shades = [attributes["class"] for _, attributes in Page(comparison.html()).tags if "title" in attributes]
    assert shades == ["shade0", "shade1", "shade2", "shade3", "shade4"] * 2


def test_a_character_that_spans_tokens_stays_readable():
    (prompt,) = compare(ScriptedEngine("né"), ScriptedEngine("nè"), ["Hi"]).prompts
    assert [token.text for token in prompt.a.tokens] == ["n", "", "é", "</s>"]
    assert (prompt.divergence.position, prompt.divergence.token_a, prompt.divergence.token_b) == (2, "\\xa9", "\\xa8")
