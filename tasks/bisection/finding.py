"""The result of a bisection, and its forms as JSON and as text."""

import shutil
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from prefect_reprise.tasks.bisection.folder import BisectionFolder
from rank_runtime.config.trees import map_strings
from rank_runtime.record.files import with_version, write_json
from rank_runtime.secrets import redact
from rank_runtime.wording import first_few

_MAX_CHANGES = 30


class Cause(StrEnum):
    """The kinds of thing that can make two runs differ."""

    CODE = "code"
    CONFIG = "config"
    ENVIRONMENT = "environment"
    INPUTS = "inputs"
    NONDETERMINISM = "nondeterminism"


@dataclass(frozen=True)
class Finding:
    """What has made the difference. Without a cause, `reason` says why none was found."""

    cause: Cause | None
    reason: str
    commit: str | None = None
    package: str | None = None
    suspects: list[str] = field(default_factory=list)
    """Commits, packages or config keys. There are several if trials between them did not run."""
    changes: list[str] = field(default_factory=list)
    exit_code: int = 0


def store_finding(folder: BisectionFolder, finding: Finding) -> dict[str, Any]:
    """Write the result into the bisection's folder, and return it as JSON."""
    fields = asdict(finding) | {
        "cause": finding.cause and str(finding.cause),
        "goal": folder.plan["goal"]["text"],
        "good": folder.plan["good"]["name"],
        "bad": folder.plan["bad"]["name"],
        "trials": folder.outcomes(),
        "folder": str(folder.root),
    }
    result: dict[str, Any] = map_strings(redact, fields)
    shutil.rmtree(folder.trees, ignore_errors=True)
    write_json(folder.result_file, with_version(result))
    return result


def describe(result: dict[str, Any]) -> str:
    """Return the text that the command line prints for a result in its JSON form."""
    if not result["cause"]:
        return str(result["reason"])
    changes = first_few(result["changes"], _MAX_CHANGES)
    lines = [f"Cause: {result['cause']}. {result['reason']}", *(f"  {line}" for line in changes)]
    return "\n".join(
        [*lines, f"Found in {len(result['trials'])} trainings. {result['folder']} can be deleted."]
    )
