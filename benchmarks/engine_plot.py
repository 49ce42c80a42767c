"""Draws tokens per second as bars, in plain SVG."""

from itertools import groupby
from typing import NamedTuple

_WIDTH, _LABELS, _BAR, _LINE = 680, 170, 440, 22
_OURS, _PEER = "#2563eb", "#9ca3af"


class Figure(NamedTuple):
    load: str
    contender: str
    tokens_per_second: float


def plot(scenarios: list[list[Figure]]) -> str:
    """A group of bars for each load of each scenario, all on one scale."""
    scale = _BAR / max(figure.tokens_per_second for figures in scenarios for figure in figures)
    shapes, y = ['<text x="12" y="24" font-size="15">Output tokens per second, prefill included</text>'], 30
    for figures in scenarios:
        for load, group in groupby(figures, key=lambda figure: figure.load):
            y += _LINE + 6
            shapes.append(f'<text x="12" y="{y}" font-weight="bold">{load}</text>')
            for _, name, rate in group:
                y += _LINE
                colour, length = _OURS if name.startswith(("native", "portable")) else _PEER, rate * scale
                shapes += [
                    f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{name}</text>',
                    f'<rect x="{_LABELS}" y="{y - 13}" width="{length:.0f}" height="17" fill="{colour}"/>',
                    f'<text x="{_LABELS + length + 6:.0f}" y="{y}">{rate:.0f}</text>',
                ]
    size = f'width="{_WIDTH}" height="{y + _LINE}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
