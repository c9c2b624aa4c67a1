"""Line plots as SVG. A plotting library would add seconds to every flow."""

import math
from collections.abc import Sequence
from html import escape
from itertools import groupby

from prefect_reprise.tasks.status.values import Curve
from rank_runtime.wording import shortened

_COLORS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#57534e", "#0891b2", "#ca8a04", "#db2777"]
_RED = "#dc2626"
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
    title: str, curves: dict[str, Curve], mark: tuple[float, str] | None = None, x_names: Sequence[str] = ()
) -> str:
    """An SVG with a line for each curve, none of which may be empty, and a red cross for each NaN or infinity.

    `mark` is a step to mark, and its caption. With `x_names`, which stand for 1, 2 and so on, the x axis shows those.
    """
    steps = [step for curve in curves.values() for step, _ in curve] + ([mark[0]] if mark else [])
    finite = {name: [each for each in curve if math.isfinite(each[1])] for name, curve in curves.items()}
    # A curve that blows up on its way to NaN would flatten all others.
    sound = [finite[name] for name in curves if x_names or len(finite[name]) == len(curves[name])]
    values = [max(-1e300, min(value, 1e300)) for curve in sound or finite.values() for _, value in curve] or [
        0
    ]
    across, up = _ticks(min(steps), max(steps)), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return _LEFT + (step - across[0]) / (across[-1] - across[0]) * (_RIGHT - _LEFT)

    def y(value: float) -> float:
        return _BOTTOM - max(0, min((value - up[0]) / (up[-1] - up[0]), 1)) * (_BOTTOM - _TOP)

    parts = [_text(_LEFT, 22, title), _text(_RIGHT, _BOTTOM + 36, "run" if x_names else "step", "end")]
    for step in (step for step in across if step % 1 == 0 and (not x_names or 0 < step <= len(x_names))):
        parts.append(
            _text(x(step), _BOTTOM + 18, x_names[int(step) - 1] if x_names else f"{step:g}", "middle")
        )
    for value in up:
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{_RIGHT}" stroke="#e4e4e7"/>')
        parts.append(_text(_LEFT - 8, y(value) + 4, f"{value:.6g}", "end"))
    for number, ((name, curve), color) in enumerate(zip(curves.items(), _COLORS, strict=False)):
        style = f'fill="none" stroke="{color}" stroke-linecap="round"'
        for is_finite, piece in groupby(curve, lambda point: math.isfinite(point[1])):
            points = [f"{x(step):.1f},{y(value) if is_finite else _TOP:.1f}" for step, value in piece]
            if is_finite:
                width = 1.5 if len(points) > 1 else 6
                parts.append(
                    f'<polyline points="{" ".join([*points, points[-1]])}" {style} stroke-width="{width}"/>'
                )
            for point in () if is_finite else points if x_names else points[:1]:
                parts.append(
                    f'<path d="M{point}m-5-5l10 10m0-10l-10 10" stroke="{_RED}" stroke-width="2.5"/>'
                )
        lost = next((point for point in curve if not math.isfinite(point[1])), None)
        remark = (
            "" if not lost else ": ✕ is NaN, or failed" if x_names else f": ✕ {lost[1]} at step {lost[0]:g}"
        )
        parts.append(_text(_LEFT, _BOTTOM + 44 + 17 * number, shortened(name, 60) + remark, color=color))
    if mark:
        parts.append(
            f'<path d="M{x(mark[0]):.1f} {_TOP - 6}V{_BOTTOM}" stroke="{_RED}" stroke-dasharray="4 3"/>'
        )
        parts.append(_text(_RIGHT, 22, mark[1], "end", _RED))
    size = f'width="{_WIDTH}" height="{_BOTTOM + 44 + 17 * len(curves)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return f'{opening}<rect {size} fill="white"/>{"".join(parts)}</svg>'
