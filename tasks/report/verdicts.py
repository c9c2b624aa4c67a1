"""Telling Prefect a verdict."""

import re
from typing import Any

import httpx
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event
from prefect.exceptions import PrefectException

from tasks.verdict.verdict import describe


def _as_plain_text(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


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
    report = f"# {verdict['verdict'].capitalize()}\n\n{_as_plain_text(describe(verdict) + runs)}"
    try:
        create_markdown_artifact(
            report, key="reprise-verdict", description=f"The verdict: {verdict['verdict']}"
        )
    except (httpx.HTTPError, PrefectException) as error:
        get_run_logger().warning("The verdict could not be stored as an artifact: %r", error)
