"""A comparison as a table."""

from framework.apps.comparison.results import ComparisonRecord, Divergence, PromptComparison
from framework.apps.reporting.display import printable, shortened, table

HEADINGS = ("#", "verdict", "at", "A chose", "B chose", "margins", "max diff", "mean diff", "prompt")


def render_table(comparison: ComparisonRecord) -> str:
    numbered = list(enumerate(comparison.prompts, start=1))
    parts = [
        f"A: {printable(str(comparison.a))}\nB: {printable(str(comparison.b))}",
        table([HEADINGS, *(cells(number, prompt) for number, prompt in numbered)]),
        "\n".join(
            f"{number}: {printable(prompt.explanation)}"
            for number, prompt in numbered
            if prompt.verdict not in ("identical", "rounding")
        ),
        comparison.summary(),
    ]
    return "\n\n".join(filter(None, parts))


def cells(number: int, prompt: PromptComparison) -> list[str]:
    return [
        str(number),
        prompt.verdict,
        *_divergence_cells(prompt.divergence),
        figure(prompt.max_difference),
        figure(prompt.mean_difference),
        shortened(printable(" ".join(prompt.prompt.split())), 32),
    ]


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}" if abs(value) >= 1 else f"{value:.2g}"


def _divergence_cells(divergence: Divergence | None) -> list[str]:
    if divergence is None:
        return ["-"] * 4
    tokens = (
        "(end)" if text is None else f'"{shortened(text, 14)}"' for text in (divergence.token_a, divergence.token_b)
    )
    margins = (divergence.margin_a, divergence.margin_b)
    return [str(divergence.position), *tokens, "-" if margins == (None, None) else " / ".join(map(figure, margins))]
