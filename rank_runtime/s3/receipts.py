"""What a run folder remembers of its uploads: which version of each file was sent, and which digests are final."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from rank_runtime.outputs import contents
from rank_runtime.outputs.written import all_outputs
from rank_runtime.record.entries import Claim
from rank_runtime.record.files import digest_of, files_under, read_json, version_of, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger

MANIFEST = "manifest.json"


def _receipt_path(run: RunFolder, path: Path) -> Path:
    name = path.relative_to(run.root) if path.is_relative_to(run.root) else path
    return run.receipts / f"{digest_of(bytes(name))}.json"


def write_receipt(run: RunFolder, path: Path, version: list[int], digest: str) -> None:
    write_json(_receipt_path(run, path), {"version": version, "digest": digest})


def synced_digest(run: RunFolder, path: Path) -> str | None:
    """Return the file's digest if its current version has been uploaded, and otherwise None."""
    with suppress(FileNotFoundError, ValueError):
        receipt = read_json(_receipt_path(run, path))
        if receipt["version"] == version_of(path.stat()):
            return str(receipt["digest"])
    return None


def unsynced(run: RunFolder) -> list[str]:
    """Return the names of the files that have yet to be uploaded."""
    names = [
        contents.name_in_record(run, path) for path in contents.all_files(run) if not synced_digest(run, path)
    ]
    return names or ([] if (run.receipts / MANIFEST).exists() else [MANIFEST])


def remember(run: RunFolder, name: str, listing: dict[str, Any]) -> None:
    """Keep a copy of the manifest or of a finished element's marker, by its name on S3."""
    write_json(run.receipts / "final" / name, listing)


def final_digests(ledger: Ledger) -> dict[str, str]:
    """Return the digests of the files that will not be written again, by their names in the record."""
    run = ledger.run
    outputs = all_outputs(run)
    in_place = {each.name for each in outputs if each.path}
    digests = {each.name: each.digest for each in outputs if each.digest and each.name not in in_place}
    for path in files_under(run.receipts / "final"):
        with suppress(ValueError, KeyError):
            listing = read_json(path)
            if path.name != MANIFEST:  # A reducer may change what the elements have written.
                digests |= {} if run.facts.has_reducer else listing["digests"]
            elif _num_attempts(listing) == len(ledger.all(Claim)):
                digests |= listing["digests"]
    may_change = (
        run.verdict_file.name,
        run.regression_file.name,
        run.outside_file.name,
        "evaluated",
        "evaluations",
    )
    return {name: digest for name, digest in digests.items() if name.partition("/")[0] not in may_change}


def _num_attempts(manifest: dict[str, Any]) -> int:
    return sum(row["attempts"] for row in [*manifest["elements"], manifest["reducer"]] if row)
