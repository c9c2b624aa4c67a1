"""The base of the typed values that are stored, or printed with `--json`."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from rank_runtime.config.elements import REDUCER
from rank_runtime.config.trees import map_strings
from rank_runtime.record.files import check_version, read_json, with_version, write_json
from rank_runtime.secrets import redact


class Model(BaseModel):
    """A field that an older format lacks has a default. A key that this release does not know is ignored."""

    model_config = ConfigDict(defer_build=True, populate_by_name=True)  # Most commands use few of the models.

    def as_json(self) -> dict[str, Any]:
        # Pydantic's own JSON refuses a file name that is not valid UTF-8.
        plain: dict[str, Any] = json.loads(json.dumps(self.model_dump(by_alias=True)))
        return plain

    def store(self, path: Path) -> None:
        write_json(path, with_version(map_strings(redact, self.as_json())))

    @classmethod
    def stored_at(cls, path: Path) -> Self | None:
        return cls.model_validate(check_version(read_json(path), path)) if path.exists() else None


def element_name(element: int | None) -> int | str | None:
    """An element as the JSON names it."""
    return "reducer" if element == REDUCER else element


Element = Annotated[
    int | None,
    BeforeValidator(lambda value: REDUCER if value == "reducer" else value),
    PlainSerializer(element_name),
]
