"""Telling Prefect a verdict."""

from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event

from prefect_reprise.flows.artifacts import add_plot, as_block, report_may_fail
from prefect_reprise.flows.plots import line_plot
from prefect_reprise.tasks.status.values import curve_of, main_metric
from prefect_reprise.tasks.verify.verdict import describe
from rank_runtime.record.folder import REDUCER, RunFolder


@report_may_fail("The verdict's plot")
def plot_verdict(verdict: dict[str, Any], original: RunFolder, rerun: RunFolder) -> None:
    found = verdict["first_divergence"] or {}
    element = {None: rerun.elements[0], "reducer": REDUCER}.get(found.get("element"), found.get("element"))
    name = found["name"] if found.get("kind") == "metric" else main_metric(rerun)
    if element is None or name is None:
        return
    rank = (found.get("kind") == "metric" and found["rank"]) or 0
    curves = {
        side: curve_of(run, element, name, rank) for side, run in (("original", original), ("rerun", rerun))
    }
    mark = None if found.get("step") is None else (found["step"], f"first difference: step {found['step']}")
    if all(curves.values()):
        add_plot("reprise-verdict-plot", "The original and the rerun.", line_plot(name, curves, mark))


def announce_verdict(verdict: dict[str, Any], job_path: str) -> None:
    get_run_logger().info("%s", describe(verdict))
    emit_event(
        event=f"reprise.verdict.{verdict['verdict']}",
        resource={"prefect.resource.id": f"reprise.job.{job_path}", "prefect.resource.name": job_path},
        payload=verdict,
    )
    runs = "".join(
        f"\n{label}: {verdict[key]}"
        for label, key in (("Original", "original"), ("Rerun", "run_dir"))
        if verdict.get(key)
    )
    report = f"# {verdict['verdict'].capitalize()}\n\n{as_block(describe(verdict) + runs)}"
    with report_may_fail("The verdict"):
        create_markdown_artifact(
            report, key="reprise-verdict", description=f"The verdict: {verdict['verdict']}"
        )
