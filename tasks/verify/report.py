"""A rerun's verdict, from the comparison to the file in its folder."""

from typing import Any

from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.reruns.rerun import original_of
from prefect_reprise.tasks.verify.compare import compare
from prefect_reprise.tasks.verify.verdict import Answer, Verdict
from rank_runtime.errors import BadInput
from rank_runtime.record.files import with_version, write_json
from rank_runtime.record.folder import RunFolder


def compare_rerun(rerun: RunFolder) -> Verdict:
    """Compare the rerun's metrics, fingerprints and files with those of its original."""
    assert rerun.facts.rerun is not None
    try:
        return compare(original_of(rerun), Record(rerun), rerun.facts.rerun.tolerance)
    except BadInput as error:  # The original has gone or changed while the rerun trained.
        return Verdict(Answer.UNVERIFIABLE, str(error))


def store_verdict(rerun: RunFolder, verdict: Verdict) -> dict[str, Any]:
    """Write the verdict into the rerun's folder, and return it as JSON."""
    assert rerun.facts.rerun is not None
    result = verdict.as_json() | {
        "original": rerun.facts.rerun.original,
        "run_id": rerun.facts.run_id,
        "run_dir": str(rerun.root),
    }
    write_json(rerun.verdict_file, with_version(result))
    return result
