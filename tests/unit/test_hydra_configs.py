"""Configs that were written for a Hydra app or for today's fairchem, under `reprise run`."""

import pytest

from prefect_reprise.tasks.config.overrides import split_boxes
from rank_runtime.errors import BadInput
from tests.support.without_prefect import prepare, train, write_files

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


@pytest.mark.parametrize("override", ["runner.lr=1e-3,1e-2", "runner.lr=range(1,4)"])
def test_a_sweep_that_would_turn_a_number_into_text_is_refused(project, override):
    with pytest.raises(BadInput, match="For a sweep, add -m"):
        launch(project, "here", override)
    with pytest.raises(BadInput, match="turn on `multirun`"):
        prepare(project, override, is_from_flow=True)
    assert (
        launch(project, "here", "runner.lr='1,2'", "runner.names=a,b").folder.config["runner"]["lr"] == "1,2"
    )


@pytest.mark.parametrize(
    ("box", "overrides"),
    [
        ("a=1 +b.c=[2, 3]\n~d", ["a=1", "+b.c=[2, 3]", "~d"]),
        ("a=1,2, b='x y=z'", ["a=1,2", "b='x y=z'"]),
        ("notes=try a higher lr=3", ["notes=try a higher lr=3"]),
        (" ", []),
    ],
)
def test_several_overrides_in_one_box_of_a_form_all_apply(box, overrides):
    assert split_boxes([box]) == overrides


def test_a_key_of_thousands_of_parts_is_refused(project):
    launch(project, "here")
    write_files(project, {"deep.yaml": f"'{'a.' * 400}b': 1"})
    for overrides, options in ([f"+{'a.' * 2000}b=1"], {}), ([], {"config_files": ["deep.yaml"]}):
        with pytest.raises(BadInput, match="nests deeper than 64 levels"):
            prepare(project, *overrides, **options)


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
