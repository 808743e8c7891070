"""A comparison as one HTML file, with no script and nothing to fetch."""

from importlib.resources import files

from framework.apps.comparison import terminal
from framework.apps.comparison.results import ComparedToken, ComparisonRecord
from framework.apps.reporting.display import printable

# The upper end of each shade, in tolerances. The first three are within rounding.
_SHADES = (0.0, 0.1, 1.0, 4.0)


def render_page(comparison: ComparisonRecord) -> str:
    import jinja2  # slow to import

    def shade(token: ComparedToken) -> str:
        if token.difference is None:
            return "unscored"
        return f"shade{sum(token.difference > bound * comparison.tolerance for bound in _SHADES)}"

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(shade=shade, figure=terminal.figure, printable=printable, lines=_lines)
    return environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8")).render(
        comparison=comparison,
        bounds=[bound * comparison.tolerance for bound in _SHADES],
        headings=terminal.HEADINGS,
        cells=terminal.cells,
    )


def _lines(text: str, line_end: str = "") -> str:
    """Keeps line breaks, and makes every other control character visible."""
    return f"{line_end}\n".join(map(printable, text.split("\n")))
