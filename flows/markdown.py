"""Markdown for the Prefect UI, in which the user's text stays text."""

import base64
import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    """Escapes with character references, which Markdown never takes for markup."""
    return re.sub(r"[^\w ,=]|_", lambda match: f"&#{ord(match[0])};", "" if value is None else str(value))


def paragraphs(lines: Iterable[str]) -> str:
    """Unlike a code block, these wrap in a narrow window. An indented line becomes an item of a list."""
    return "\n\n".join(f"{'- ' * line.startswith(' ')}{text(line.strip())}" for line in lines)


def code_block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}\n{code}\n{fence}"


def image(svg: str) -> str:
    """An image artifact would do, but the UI prints its whole address below it."""
    return f"![plot](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [map(text, columns), ["---"] * len(columns), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
