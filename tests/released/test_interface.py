"""A program that was written against a release keeps working. Names may be added, and none may change."""

import inspect
import json
from pathlib import Path

import pytest

from tests.released.interface import describe_interface

RELEASES = sorted(Path(__file__).parent.glob("interface-*.json"))
CORRECTED_DEFAULTS = {
    "job.wandb.timeout_s": 180,  # It only bounds a wait. At 20, runs were lost whenever W&B was slow.
}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def today():
    return describe_interface()


def test_flags_stay(released, today):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(today["flags"][command]), command


def test_config_keys_and_their_defaults_stay(released, today):
    assert {key: today["config"][key] for key in released["config"]} == released[
        "config"
    ] | CORRECTED_DEFAULTS


def test_calls_stay_valid(released, today):
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD.description
    for name, parameters in released["signatures"].items():
        now = today["signatures"][name]
        in_order = [each for each in parameters if each.startswith((positional, "positional-only"))]
        assert now[: len(in_order)] == in_order, name
        assert set(parameters) <= set(now), name
        assert all("=" in each or "*" in each for each in set(now) - set(parameters)), name
    assert set(released["context"]) <= set(today["context"])
