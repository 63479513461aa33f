"""Bar and line charts as plain SVG."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.sax.saxutils import escape

INK, FAINT, GRID = "#1f2328", "#59636e", "#e4e7eb"
BLUE, LIGHT_BLUE, ORANGE, GREY = "#0b5cad", "#62a8e5", "#d9730d", "#8c959f"


@dataclass
class Line:
    name: str
    colour: str
    # Both coordinates run from 0 to 1.
    points: Sequence[tuple[float, float]]
    # A calculated line is dashed and has no markers.
    measured: bool = True


def text(x: float, y: float, words: str, style: str = "", colour: str = INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}" {style}>{escape(words)}</text>'


def document(width: int, height: int, title: str, subtitle: str, parts: Sequence[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"',
            f' width="{width}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="13">',
            f"<title>{escape(title)}</title>",
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            text(20, 30, title, 'font-size="17" font-weight="bold"'),
            text(20, 50, subtitle, colour=FAINT),
            *parts,
            "</svg>\n",
        ]
    )


def bar_colour(name: str) -> str:
    if name.startswith("aicache"):
        return LIGHT_BLUE if "no plan" in name else BLUE
    return GREY if name in ("local files", "the limit") else ORANGE


def bars(title: str, subtitle: str, panels: Mapping[str, Mapping[str, float]]) -> str:
    """Two columns of panels, each with a scale of its own that starts at zero."""
    parts, top = [], 88
    titles = list(panels)
    for pair in (titles[at : at + 2] for at in range(0, len(titles), 2)):
        for column, heading in enumerate(pair):
            left, values = 20 + 450 * column, panels[heading]
            parts.append(text(left, top, heading, 'font-weight="bold"'))
            for row, (name, value) in enumerate(values.items()):
                y, length = top + 10 + 22 * row, 240 * value / max(values.values())
                parts += [
                    text(left + 112, y + 13, name, 'text-anchor="end"'),
                    f'<rect x="{left + 120}" y="{y}" width="{length:.1f}" height="17"',
                    f' fill="{bar_colour(name)}"/>',
                    text(left + 126 + length, y + 13, f"{value:,.0f}"),
                ]
        top += 45 + 22 * max(len(panels[heading]) for heading in pair)
    return document(920, top - 10, title, subtitle, parts)


def lines(title: str, subtitle: str, axes: tuple[str, str], curves: Sequence[Line]) -> str:
    """One share against another, with a legend in the order of `curves`."""
    left, top, width, height = 75, 80, 655, 320

    def place(x: float, y: float) -> tuple[float, float]:
        return left + x * width, top + (1 - y) * height

    middle = 'text-anchor="middle"'
    parts = [
        text(left + width / 2, top + height + 44, axes[0], middle),
        text(-top - height / 2, 24, axes[1], f'{middle} transform="rotate(-90)"'),
    ]
    for tick in (step / 5 for step in range(6)):
        x, y = place(tick, tick)
        parts += [
            f'<path d="M{left} {y:.1f}h{width}" stroke="{GRID}"/>',
            text(left - 8, y + 4, f"{tick:.0%}", 'text-anchor="end"', FAINT),
            text(x, top + height + 20, f"{tick:.0%}", middle, FAINT),
        ]
    for row, curve in reversed(list(enumerate(curves))):
        points = [place(*point) for point in curve.points]
        stroke = f'fill="none" stroke="{curve.colour}" stroke-width="2.5"'
        if not curve.measured:
            stroke = stroke.replace("2.5", "1.5") + ' stroke-dasharray="6 4"'
        x, y = left + width - 235, top + height - 20 * (len(curves) - row) + 2
        parts += [
            f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}" {stroke}/>',
            f'<path d="M{x} {y}h30" {stroke}/>',
            text(x + 38, y + 4, curve.name),
        ]
        if curve.measured:
            circle = '<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}"/>'
            parts += [circle.format(*point, curve.colour) for point in points]
    return document(760, top + height + 62, title, subtitle, parts)
