"""Sweeps on the command line, in the grammar of Hydra's `--multirun`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from prefect_reprise.tasks.config.compose import first_line
from rank_runtime.config.schema import MAX_ELEMENTS
from rank_runtime.errors import BadInput


@dataclass(frozen=True)
class Multirun:
    """The overrides of a command, each with the plain overrides that it stands for."""

    choices: Sequence[Sequence[str]]

    @classmethod
    def parse(cls, overrides: Sequence[str], config_folder: Path) -> Self:
        return cls([_choices_of(text, config_folder) for text in overrides])

    @property
    def size(self) -> int:
        return math.prod(map(len, self.choices))

    def overrides_of(self, element: int) -> list[str]:
        """As in Hydra, the last override varies fastest."""
        chosen = []
        for choices in reversed(self.choices):
            element, position = divmod(element, len(choices))
            chosen.append(choices[position])
        return chosen[::-1]


def _choices_of(text: str, config_folder: Path) -> list[str]:
    key, _, value = text.partition("=")
    try:
        parsed = OverridesParser.create().parse_override(text)
    except HydraException as error:
        if "," in value or "(" in value:  # Anything else is plain text, as it is without -m.
            raise BadInput(f"{text}: {first_line(error)}. Put text that is no sweep in quotes.") from None
        return [text]
    if not parsed.is_sweep_override():
        return [text]
    if not parsed.is_discrete_sweep():
        raise BadInput(f"{text}: a sweep needs a list of values, as in 1,2 or range(0,1,0.25).")
    if isinstance(pattern := parsed.value(), Glob):
        group = config_folder / key.lstrip("+").partition("@")[0]
        values = pattern.filter(sorted(path.stem for path in group.glob("*.y*ml")))
    else:
        try:
            values = list(islice(parsed.sweep_string_iterator(), MAX_ELEMENTS + 1))
        except (HydraException, ValueError) as error:
            raise BadInput(f"{text}: {first_line(error)}.") from None
    if not values:
        raise BadInput(f"{text} gives no value, so the sweep would be empty.")
    return [f"{key}={each}" for each in values]
