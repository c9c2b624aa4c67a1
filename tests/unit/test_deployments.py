"""What `reprise up` does to a deployment that was changed in the UI."""

import pytest

from prefect_reprise.services.deployments import merge_settings

KEY = "parameters.config"


@pytest.mark.parametrize(
    ("last", "in_file", "on_server", "expected", "words"),
    [
        ("a", "a", "a", "a", None),
        ("a", "b", "a", "b", None),
        ("a", "a", "ui", "ui", "kept the change"),
        (None, None, "ui", "ui", "kept the change"),
        ("a", "a", None, None, "kept the change"),
        ("a", None, "a", None, None),
        ("a", "b", "ui", "b", 'which was "ui"'),
    ],
)
def test_the_ui_wins_unless_the_file_has_changed_too(last, in_file, on_server, expected, words):
    merged, notices = merge_settings(*({KEY: each} if each else {} for each in (last, in_file, on_server)))

    assert merged == ({KEY: expected} if expected else {})
    assert [words in notice for notice in notices] == ([True] if words else [])


def test_with_no_memory_of_the_last_time_the_file_wins_and_says_so():
    assert merge_settings(None, {KEY: "a"}, {KEY: "ui"}) == (
        {KEY: "a"},
        [f'prefect.yaml has replaced {KEY}, which was "ui".'],
    )
