"""Line plots as SVG. A plotting library would add seconds to every flow."""

import math
from html import escape

from prefect_reprise.tasks.status.values import Curve
from rank_runtime.wording import shortened

_COLORS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777"]
MAX_CURVES = len(_COLORS)
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 70, 700, 40, 300


def _ticks(low: float, high: float) -> list[float]:
    """Round values that cover the range."""
    if not high - low > 1e-9 * abs(high):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    rough = high / 5 - low / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= rough)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "start", color: str = "#3f3f46") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}">{escape(shortened(text, 90))}</text>'


def line_plot(
    title: str, curves: dict[str, Curve], mark: tuple[float, str] | None = None, x_label: str = "step"
) -> str:
    """An SVG with a line for each curve, none of which may be empty. `mark` is a step to mark, and its caption."""
    steps = [step for curve in curves.values() for step, _ in curve] + ([mark[0]] if mark else [])
    values = [value for curve in curves.values() for _, value in curve]
    across, up = _ticks(min(steps), max(steps)), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return _LEFT + (step - across[0]) / (across[-1] - across[0]) * (_RIGHT - _LEFT)

    def y(value: float) -> float:
        return _BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (_BOTTOM - _TOP)

    parts = [_text(_LEFT, 22, title), _text(_RIGHT, _BOTTOM + 36, x_label, "end")]
    parts += (_text(x(step), _BOTTOM + 18, f"{step:g}", "middle") for step in across if step % 1 == 0)
    for value in up:
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{_RIGHT}" stroke="#e4e4e7"/>')
        parts.append(_text(_LEFT - 8, y(value) + 4, f"{value:.6g}", "end"))
    for number, ((name, curve), color) in enumerate(zip(curves.items(), _COLORS, strict=False)):
        points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in [*curve, curve[-1]])
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.5" stroke-linecap="round"/>'
        )
        parts.append(_text(_LEFT, _BOTTOM + 44 + 17 * number, name, color=color))
    if mark:
        parts.append(
            f'<path d="M{x(mark[0]):.1f} {_TOP - 6}V{_BOTTOM}" stroke="#dc2626" stroke-dasharray="4 3"/>'
        )
        parts.append(_text(_RIGHT, 22, mark[1], "end", "#dc2626"))
    size = f'width="{_WIDTH}" height="{_BOTTOM + 44 + 17 * len(curves)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return f'{opening}<rect {size} fill="white"/>{"".join(parts)}</svg>'
