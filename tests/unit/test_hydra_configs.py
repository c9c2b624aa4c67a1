"""Configs that were written for a Hydra app or for today's fairchem, under `reprise run`."""

import pytest

from rank_runtime.errors import BadInput
from tests.support.without_prefect import prepare, train, warnings_of, write_files

RUNNER = "runner: {_target_: json.JSONDecoder, lr: 0.1, names: a, place: '%s'}\n"


def launch(project, place="here", *overrides, more=""):
    write_files(project, {"config.yaml": more + RUNNER % place})
    return prepare(project, *overrides)


def test_hydras_folders(project):
    stored = launch(
        project, "${hydra:runtime.cwd}/data ${hydra:runtime.output_dir}/out ${hydra:job.name}"
    ).folder.config

    assert stored["runner"]["place"] == f"{project}/data ${{job.metadata.results_dir}}/out config"


@pytest.mark.parametrize(
    ("place", "overrides", "more", "words"),
    [
        ("${hydra:runtime.choices.model}", [], "", "`reprise run` has only runtime.cwd"),
        ("${times:2,3}", [], "", "runner.place uses the resolver times"),
        ("x", [], "hydra: {launcher: {timeout_min: 5}}\n", "Set job.scheduler.* instead"),
        ("x", [], "defaults: [_self_, {override hydra/launcher: other}]\n", "Set job.scheduler.* instead"),
        ("x", ["hydra.launcher.nodes=2"], "", "Set job.scheduler.* instead"),
        ("x", ["job.graph_parallel.mod=spatial"], "", "Did you mean mode?"),
    ],
)
def test_what_only_a_hydra_app_has_is_refused_with_the_way_out(project, place, overrides, more, words):
    with pytest.raises(BadInput) as refusal:
        launch(project, place, *overrides, more=more)

    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("override", "warns"),
    [
        ("runner.lr=1e-3,1e-2", True),
        ("runner.lr=range(1,4)", True),
        ("runner.names=a,b", False),
        ("runner.lr=1", False),
    ],
)
def test_a_sweep_that_turns_a_number_into_text_is_warned_of(project, override, warns):
    assert ("For a sweep, add -m" in warnings_of(launch(project, "here", override))) is warns


@pytest.mark.slow
def test_fairchems_newer_keys_reach_the_runner(project):
    source = """
    class Runner:
        def __init__(self, part, mode):
            self.part, self.mode = part, mode

        def run(self):
            report(part=self.part._target_, read=self.mode.lower(), **self.job_config.graph_parallel)
    """
    keys = {
        "recursive_instantiate_runner": False,
        "graph_parallel": {"mode": "all_to_all", "partition": "SPATIAL"},
    }
    run = train(
        project,
        source,
        "+runner.part._target_=json.JSONDecoder",
        "+runner.mode=${job.graph_parallel.partition}",
        **keys,
    )

    assert run.result("0-0.json") == {
        "part": "json.JSONDecoder",
        "read": "spatial",
        "group_size": 1,
        "mode": "all_to_all",
        "partition": "spatial",
    }
