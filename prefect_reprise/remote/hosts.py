"""The hosts that projects were sent to, by which a command finds a run that is not on this machine."""

from contextlib import suppress
from pathlib import Path

from prefect_reprise.tasks.find import find_run, reprise_home
from rank_runtime.errors import BadInput
from rank_runtime.record.files import files_under, read_json, write_json

TAKE_A_RUN = (
    "status",
    "logs",
    "cancel",
    "results",
    "outputs",
    "resume",
    "add",
    "rerun",
    "fork",
    "reduce",
    "sync",
    "accept",
)


def remember(host: str, key: str, root: Path) -> None:
    write_json(reprise_home() / "hosts" / f"{key}-{host}.json", {"host": host, "root": str(root)})


def hosts_that_may_have(name: str) -> list[str]:
    """Return none if the run is here. This project's latest host comes first."""
    uses = [
        (read_json(path), path.stat().st_mtime)
        for path in files_under(reprise_home() / "hosts")
        if path.suffix == ".json"
    ]
    own = [(use, time) for use, time in uses if Path.cwd().is_relative_to(use["root"])]
    if not uses or name.startswith("s3://"):
        return []
    with suppress(BadInput):
        if find_run(name).facts.created > max((time for _, time in own), default=0) or name != "last":
            return []
    ranked = sorted(own if name == "last" else uses, key=lambda each: (each in own, each[1]), reverse=True)
    return list(dict.fromkeys(use["host"] for use, _ in ranked))
