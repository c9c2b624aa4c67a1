"""Printing. With --json, standard output holds one object and nothing else."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import Parameter, Token
from rich.console import Console

from rank_runtime.errors import RepriseError
from rank_runtime.wording import printable

JsonFlag = Annotated[
    bool, Parameter(name="--json", help="Print one JSON object, and all else to standard error.")
]
DetachFlag = Annotated[bool, Parameter(help="Return once the run is queued.")]
CredentialsOption = Annotated[str | None, Parameter(help="A JSON file with the keys for an s3:// address.")]


def _indices(_type: object, tokens: Sequence[Token]) -> list[int]:
    return [int(word) for token in tokens for word in token.value.split(",")]


ElementsOption = Annotated[list[int] | None, Parameter(name=["--element", "-e"], converter=_indices)]


class Output:
    """Prints a command's text and its result, each to the right stream."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        # Names, paths and tracebacks are the user's text, never markup.
        self.console = Console(stderr=as_json, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if not self.console.is_terminal:
            self.console.width = 10_000  # A folded run id cannot be searched for.

    def say(self, text: str) -> None:
        """Print text for a person."""
        self.console.print(printable(text))

    def result(self, data: dict[str, Any]) -> None:
        """Print the JSON object, if one was asked for."""
        if self.as_json:
            print(json.dumps(data, default=str), flush=True)

    def refuse(self, error: RepriseError) -> int:
        """Print the error, and return the exit code for it."""
        message = str(error)
        print_error(f"reprise: {message}")
        self.result({"error": message})
        return error.exit_code


def confirm(question: str) -> bool:
    """Ask a yes-or-no question on the terminal."""
    print(f"{question} [yes/no] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def print_error(text: str) -> None:
    """Print to standard error."""
    print(printable(text), file=sys.stderr, flush=True)
