import json
import re
from pathlib import Path

import jsonschema
import pytest

from docs import make_reference
from docs.make_schema import TARGET, config_schema
from prefect_reprise.tasks.config.validation import job_defaults
from prefect_reprise.tasks.config.yaml_files import parse_yaml
from rank_runtime.config.trees import dotted
from tests.support.user import REPOSITORY


def test_the_config_reference_has_exactly_the_schemas_keys():
    section = (
        (REPOSITORY / "docs/reference/config.md")
        .read_text()
        .partition("## Keys of `job`")[2]
        .partition("\n## ")[0]
    )
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    documented = {key for cell in first_cells for key in re.findall("`(.*?)`", cell)}
    values = dotted(job_defaults("any"))
    in_schema = {
        key for key, value in values if not (isinstance(value, dict) and value) and not key[-1].isdigit()
    }

    assert documented == in_schema


def test_links_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings
            ], (
                page,
                anchor,
            )


def test_the_shipped_json_schema_is_current():
    assert TARGET.read_text() == config_schema(), "run `make docs`"


def test_the_reference_of_the_commands_is_current():
    assert make_reference.TARGET.read_text() == make_reference.command_reference(), "run `make docs`"


def test_troubleshooting_quotes_messages_that_exist():
    folders = ("flows", "tasks", "rank_runtime", "prefect_reprise/cli", "prefect_reprise/services")
    source = "".join(path.read_text() for folder in folders for path in (REPOSITORY / folder).rglob("*.py"))
    joined = re.sub(r'"\s+f?"', "", source)
    quoted = re.findall(r"^\| `(.*?)`", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.MULTILINE)

    assert len(quoted) > 20
    assert [text for text in quoted if text not in joined] == []


def problems(text):
    return list(
        jsonschema.Draft7Validator(json.loads(TARGET.read_text())).iter_errors(parse_yaml(text, Path()))
    )


def test_the_json_schema_takes_what_reprise_takes():
    files = [*REPOSITORY.glob("examples/*/*.yaml"), TARGET.with_name("train.yaml")]
    typed = (
        "job: {seed: '${s}', wandb: true, scheduler: {mode: SLURM, slurm: {time: 12:00:00, partition: 100}}}"
    )

    assert [problems(text) for text in [typed, *(path.read_text() for path in files)]] == [[]] * (
        len(files) + 1
    )


@pytest.mark.parametrize("text", ["job: {sed: 1}", "job: {scheduler: {mode: ray}}", "script: {file: {a: 1}}"])
def test_the_json_schema_marks_mistakes(text):
    assert problems(text)
