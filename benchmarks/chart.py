"""An SVG chart of native's lead over the best peer, with a bar for each row and model."""

import math
from collections.abc import Sequence
from html import escape
from pathlib import PurePath

from benchmarks.errors import BenchmarkError
from benchmarks.results import Results
from benchmarks.rows import BEST_PEER

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")  # told apart with any colour vision
_WIDTH, _LEFT, _PLOT, _TOP, _BAR, _GAP = 760, 130, 480, 84, 15, 10


def as_svg(races: Sequence[Results]) -> str:
    """Where several races hold the same model and row, the last counts."""
    groups: dict[str, dict[str, tuple[float, str]]] = {}
    for race in races:
        for row in race.rows:
            for unit in row.units:
                if (ratio := row.ratio(BEST_PEER, unit)) and (peer := row.best(BEST_PEER, unit)):
                    label = row.name if len(row.units) == 1 else f"{row.name}, {unit.split()[0]}"
                    groups.setdefault(label, {})[race.model] = ratio, peer.engine
    if not groups:
        raise BenchmarkError("no row has figures of both native and a peer, so there is nothing to draw")
    colours = {model: _COLOURS[n % len(_COLOURS)] for n, model in enumerate(dict.fromkeys(r.model for r in races))}
    most = math.ceil(max(ratio for bars in groups.values() for ratio, _ in bars.values()))
    scale = _PLOT / most

    machines = "; ".join(dict.fromkeys(f"{race.cpu}, {race.threads} threads" for race in races))
    title = "Native's speed over the best peer's"
    marks = [_text(12, 22, title, 'font-size="15" font-weight="bold"'), _text(12, 42, machines)]
    for number, (model, colour) in enumerate(colours.items()):
        marks += [_bar(12 + 190 * number, 54, 12, colour), _text(29 + 190 * number, 65, PurePath(model).name)]
    y = _TOP
    for label, bars in groups.items():
        marks.append(_text(_LEFT - 8, y + len(bars) * _BAR / 2 + 3, label, 'text-anchor="end"'))
        for model, (ratio, engine) in bars.items():
            end = _LEFT + max(ratio, 1) * scale
            marks += [_bar(_LEFT, y, ratio * scale, colours[model]), _text(end + 5, y + 11, f"{ratio:.2f}x {engine}")]
            y += _BAR
        y += _GAP
    marks.append(f'<path d="M{_LEFT + scale:.1f} {_TOP - 6}V{y}" stroke="#222" stroke-dasharray="4 3"/>')
    for tick in range(0, most + 1, math.ceil(most / 8)):
        marks.append(_text(_LEFT + tick * scale, y + 14, f"{tick}x", 'text-anchor="middle"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 24}"'
            f' viewBox="0 0 {_WIDTH} {y + 24}" role="img" font-family="sans-serif" font-size="12" fill="#222">',
            f'<title>{title}</title><rect width="100%" height="100%" fill="#fff"/>',
            *marks,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{_BAR - 2}" fill="{colour}"/>'
