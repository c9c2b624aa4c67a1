import re

from tasks.config.suggestions import dotted
from tasks.config.validation import job_defaults
from tests.support.user import REPOSITORY


def test_the_config_reference_has_exactly_the_schemas_keys():
    section = (
        (REPOSITORY / "docs/config.md").read_text().partition("## Keys of `job`")[2].partition("\n## ")[0]
    )
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    documented = {key for cell in first_cells for key in re.findall("`(.*?)`", cell)}
    values = dotted(job_defaults("any"))
    in_schema = {
        key for key, value in values if not (isinstance(value, dict) and value) and not key[-1].isdigit()
    }

    assert documented == in_schema


def test_links_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings], (
                page,
                anchor,
            )
