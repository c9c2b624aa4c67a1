import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_reprise.tasks.config.layers import expand_dotted_keys, merge_layer
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.sweeps import Sweep, parse_subset
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.launch import draft_plan, plan_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, plan_rerun
from rank_runtime.config.elements import Configs
from rank_runtime.config.trees import dotted, for_rank
from rank_runtime.errors import BadInput
from rank_runtime.record.files import to_yaml
from tests.support.without_prefect import write_files

BASE = {"job": {"tags": ["base"]}, "runner": {"_target_": "mine.Runner", "a": 0, "b": 0, "sizes": [1, 2]}}
seeded = settings(derandomize=True, deadline=None, database=None)
values = st.sampled_from([None, 0, 1, 1.0, True, "x", [], [1]])
trees = st.dictionaries(
    st.sampled_from("abc"),
    st.recursive(
        values, lambda below: st.dictionaries(st.sampled_from("abc"), below, min_size=1), max_leaves=6
    ),
)


@pytest.fixture
def request_for(project):
    def make(sweep=None, *overrides, files=None, base=BASE, **options):
        contents = {"base.yaml": base, "sweep.yaml": sweep, **(files or {})}
        write_files(project, {"mine.py": ""} | {name: to_yaml(each) for name, each in contents.items()})
        return Request("base.yaml", overrides, str(project), array="sweep.yaml" if sweep else None, **options)

    return make


def runners(request, *keys):
    configs = draft_plan(request, Site()).configs
    return {index: tuple(configs.of(index)["runner"][key] for key in keys) for index in configs.indices}


def axis(key, *options):
    return [{"tags": [f"{key}{each}"], "config": {f"runner.{key}": each}} for each in options]


def test_the_first_axis_varies_fastest_and_tags_join_in_order(request_for):
    request = request_for({"grid": [axis("a", 1, 2), axis("b", 3, 4, 5)]}, tags=["last"], subset=[4, 1])
    configs = draft_plan(request, Site()).configs

    assert runners(request, "a", "b") == {1: (2, 3), 4: (1, 5)}
    assert configs.of(4)["job"]["tags"] == ["base", "a1", "b5", "last"]
    assert configs.of(4)["job"]["scheduler"]["num_array_jobs"] == 6


def test_each_layer_beats_those_below(request_for):
    def layer(word, keys):
        return {"runner": dict.fromkeys(keys, word)}

    base = {"runner": {"_target_": "mine.Runner", **dict.fromkeys("abcde", "base")}}
    files = {"shared.yaml": layer("shared", "bcde"), "own.yaml": layer("own file", "cde")}
    sweep = {"array": [{"config_files": "own.yaml", "config": layer("entry", "de")}]}
    request = request_for(sweep, "runner.e=command", base=base, files=files, config_files=["shared.yaml"])

    assert runners(request, *"abcde") == {0: ("base", "shared", "own file", "entry", "command")}


def test_a_new_key_draws_one_warning_and_a_list_is_replaced_whole(request_for):
    request = request_for({"array": [{"config": {"runner": {"size": 1, "sizes": [9]}, "job.seed": 1}}] * 2})

    assert draft_plan(request, Site()).warnings == [
        "runner.size is set by a layer, but no layer below has it. Did you mean runner.sizes?"
    ]
    assert runners(request, "sizes")[1] == ([9],)


def test_interpolations_see_the_elements_values_and_one_moment(request_for):
    base = {"lr": 0, "runner": {"_target_": "mine.Runner", "name": "lr-${lr}", "at": "${now:%f}"}}
    found = runners(
        request_for({"array": [{"config": {"lr": lr}} for lr in (1, 2)]}, base=base), "name", "at"
    )

    assert [name for name, _ in found.values()] == ["lr-1", "lr-2"]
    assert found[0][1] == found[1][1]


@pytest.mark.parametrize(
    ("overrides", "by_rank"),
    [
        ([], [1, 2, 3, 1]),
        (["runner.a.mpi_repeat=2"], [1, 1, 2, 2]),
        (["runner.a=7"], [7] * 4),
        (["runner.a=7", "runner.a.mpi_split=[{x:1},{x:2}]"], [{"x": 1}, {"x": 2}] * 2),
    ],
)
def test_splits(request_for, overrides, by_rank):
    request = request_for({"array": [{"config": {"runner.a.mpi_split": [1, 2, 3]}}]}, *overrides)
    (value,) = runners(request, "a")[0]

    assert [for_rank(value, rank) for rank in range(4)] == by_rank


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"array": [{}, {"config": {"job.scheduler.num_nodes": 2}}]}, "changes job.scheduler.num_nodes"),
        ({"array": [{"confg": {}}]}, "array.0.confg is not a known key. Did you mean config?"),
        ({"array": []}, "array must be a list"),
        ({"grid": axis("a", 1)}, "grid.0 must be a list"),
        ({"sweep": []}, "either `array:` or `grid:`"),
        ({"array": [{"config_files": ["none.yaml"]}]}, "none.yaml: No such file"),
        ({"array": [{"config": {"runner.a": {"mpi_split": []}}}]}, "write {mpi_split: [a, b]}"),
        ({"array": [{"config": {"runner.a.mpi_split": [1], "runner.b": "x${.a}"}}]}, "into a text"),
        ({"grid": [axis("a", *range(10))] * 30}, "the limit is 100,000"),
    ],
)
def test_bad_sweeps(request_for, sweep, words):
    with pytest.raises(BadInput) as error:
        draft_plan(request_for(sweep), Site())
    assert words in str(error.value)


def test_subsets(request_for):
    assert parse_subset(["3,0", "5"]) == [3, 0, 5]
    assert list(runners(request_for(None, "job.scheduler.num_array_jobs=4", subset=[3]))) == [3]
    with pytest.raises(BadInput, match="the elements are 0 to 0"):
        runners(request_for(subset=[1]))
    with pytest.raises(BadInput, match="numbers from 0"):
        parse_subset(["-1"])


def test_a_rerun_keeps_each_elements_values(request_for):
    run = create_run(plan_run(request_for({"array": axis("a", 1, 2, 3)}, subset=[0, 2])))
    rerun = create_run(plan_rerun(Origin(str(run.root), ["runner.b=5"]), RerunOptions()))

    assert [(each, *map(rerun.configs.of(each)["runner"].get, "ab")) for each in rerun.elements] == [
        (0, 1, 5),
        (2, 3, 5),
    ]


@seeded
@given(trees)
def test_nested_and_dotted_keys_mean_the_same(tree):
    assert (
        expand_dotted_keys(
            {
                key: value
                for key, value in dotted(tree)
                if not isinstance(value, dict) and not key[-1].isdigit()
            }
        )
        == tree
    )


@seeded
@given(trees, trees)
def test_the_upper_layer_wins_and_the_lower_shows_through(lower, upper):
    result = dict(dotted(merge_layer(lower, upper)))

    assert all(result[key] == value for key, value in dotted(upper) if not isinstance(value, dict))
    assert all(result[key] == lower[key] for key in lower.keys() - upper.keys())


@seeded
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_a_grid_has_each_combination_once(sizes):
    sweep = Sweep([range(size) for size in sizes])
    expected = [list(each[::-1]) for each in itertools.product(*map(range, sizes[::-1]))]

    assert [sweep.entries_of(element) for element in range(len(sweep))] == expected


@seeded
@given(trees.filter(bool), st.lists(trees, max_size=3))
def test_configs_come_back_from_their_differences(first, others):
    def typed(tree):
        return sorted((key, type(value).__name__) for key, value in dotted(tree))

    configs = Configs.from_elements(enumerate([first, *others]))
    for index, config in enumerate([first, *others]):
        assert (configs.of(index), typed(configs.of(index))) == (config, typed(config))


@pytest.mark.parametrize(
    ("below", "layer", "result"),
    [
        ([1, 2], {"runner.x.0": 5}, [5, 2]),
        ({0: 1, 1: 1}, {"runner.x.0": 5}, {0: 5, 1: 1}),
        ({"enc.w": 1}, {"runner": {"x": {"enc.w": 5}}}, {"enc.w": 5}),
        (
            {"mpi_split": [{"a": 1}, {"a": 2}]},
            {"runner.x.b": 5},
            {"mpi_split": [{"a": 1, "b": 5}, {"a": 2, "b": 5}]},
        ),
        (1, {"runner": None, "job": None}, 1),
    ],
)
def test_a_layer_changes_only_what_it_names(request_for, below, layer, result):
    base = {"job": {"seed": 5}, "runner": {"_target_": "mine.Runner", "x": below}}
    plan = draft_plan(request_for({"array": [{"config": layer}]}, base=base), Site())

    assert (plan.configs.first["runner"]["x"], plan.configs.first["job"]["seed"], plan.warnings) == (
        result,
        5,
        [],
    )


def test_keys_below_an_interpolation_are_not_lost(request_for):
    base = {"o": {"a": 1, "b": 2}, "runner": {"_target_": "mine.Runner", "x": "${o}"}}
    with pytest.raises(BadInput, match="cannot be set one by one"):
        draft_plan(request_for({"array": [{"config": {"runner.x.a": 5}}]}, base=base), Site())


def test_the_order_and_the_type_of_keys_are_stored(request_for):
    pipelines = [{"crop": 1, "flip": 1}, {"flip": 1, "crop": 1}, {"crop": {0: 1}}]
    run = create_run(plan_run(request_for({"array": [{"config": {"runner.a": each}} for each in pipelines]})))

    assert repr([run.configs.of(element)["runner"]["a"] for element in run.elements]) == repr(pipelines)


def test_a_grid_may_list_the_values_of_each_key(request_for):
    sweep = {"grid": {"runner.a": [1, 2], "runner": {"sizes": [[3], [4, 5]]}}}

    assert list(runners(request_for(sweep), "a", "sizes").values()) == [
        (1, [3]),
        (2, [3]),
        (1, [4, 5]),
        (2, [4, 5]),
    ]
    with pytest.raises(BadInput, match=r"grid.runner.a is 1. List its values"):
        runners(request_for({"grid": {"runner.a": 1}}))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["runner.a=1,2", "runner.b=x,y"], [(1, "x"), (1, "y"), (2, "x"), (2, "y")]),
        (["runner.a=range(0,1,0.5)", "runner.b='x,y'"], [(0.0, "x,y"), (0.5, "x,y")]),
        (["runner.a=[1,2],[3]", "runner.b=${runner.a}"], [([1, 2], [1, 2]), ([3], [3])]),
        (["size=small,large", "runner.b=5"], [(1, 5), (9, 5)]),
        (["size=glob(*)"], [(9, 0), (1, 0)]),
    ],
)
def test_multirun_has_hydras_grammar_and_order(request_for, project, overrides, expected):
    for name, size in (("small", 1), ("large", 9)):
        write_files(project, {f"size/{name}.yaml": f"# @package _global_\nrunner: {{a: {size}}}"})
    base = BASE | {"defaults": ["_self_", {"size": "small"}]}

    assert (
        list(runners(request_for(None, *overrides, base=base, multirun=True), "a", "b").values()) == expected
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("runner.a=interval(0,1)", "needs a list of values"),
        ("runner.a=range(0)", "would be empty"),
        ("runner.a=range(1000000000000)", "which is the limit"),
        ("runner.a=1,(", "in quotes"),
        ("job.scheduler.num_nodes=1,2", "all elements of a run share"),
    ],
)
def test_a_multirun_that_cannot_be_is_refused(request_for, override, message):
    with pytest.raises(BadInput, match=message):
        runners(request_for(None, override, multirun=True))
