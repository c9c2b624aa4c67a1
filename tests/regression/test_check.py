"""Limits and baselines, on records that are written by hand."""

import json
import shutil

import pytest

from prefect_reprise.tasks.bisection.case import runs_to_bisect
from prefect_reprise.tasks.bisection.goal import goal_in_training
from prefect_reprise.tasks.config.request import Request, Trigger
from prefect_reprise.tasks.publish import finish_record
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.regression.accept import accept
from prefect_reprise.tasks.regression.check import check_regression
from prefect_reprise.tasks.runs.history import history_of, origin_of
from prefect_reprise.tasks.runs.launch import plan_run
from rank_runtime.config.limits import Limit
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.entries import Ending
from rank_runtime.record.files import write_atomically, write_yaml
from rank_runtime.tracking.heartbeat_writer import StepTimer
from tests.support.by_hand import end
from tests.support.repositories import commit
from tests.support.without_prefect import prepare, write_project


@pytest.fixture
def night(project):
    write_project(project, "", regression={"limits": {"loss": "+10%"}})

    def make(*logged, overrides=(), cpu="a CPU", step_time=1.0, ending=Ending.SUCCEEDED, **request):
        """`logged` has the last values of each element, and then those of the reducer."""
        run = prepare(project, *overrides, **request)
        for element, values in zip(run.folder.elements_and_reducer, logged, strict=True):
            end(run, ending, element)
            rows = (
                {"step": step, "values": each} for step, each in enumerate([{"lr": 1}, values, {"lr": 2}])
            )
            write_atomically(run.folder.metrics(element, 0), "".join(f"{json.dumps(row)}\n" for row in rows))
            for rank, share in enumerate((0.5, 1)):
                measured = {"step_time": step_time * share, "peak_memory": 2.0 * share}
                facts = {
                    "world_size": 2,
                    "threads": 1,
                    "hardware": {"cpu": cpu, "gpu": None},
                    "measured": measured,
                }
                write_yaml(run.folder.cluster_env(element, rank), facts | {"versions": {"python": "3"}})
        run.id, run.report = run.folder.facts.run_id, check_regression(run.folder)
        finish_record(run.folder)
        return run

    return make


def verdicts(run):
    return {(row["element"], row["name"]): row["verdict"] for row in run.report.as_json()["metrics"]}


@pytest.mark.parametrize(
    ("limit", "baseline", "within", "beyond"),
    [
        ("+2%", 50, [0, 51], [51.1]),
        ("+2%", -50, [-49, -70], [-48.9]),
        ("2 %", 0, [0, -1], [1e-9]),
        (-0.01, 0.9, [0.89, 1], [0.8899]),
        (1e-05, 1, [1.00001], [1.00002]),
        ("-0%", 3, [3, 4], [2.99]),
        (0, 3, [3], [2.99, 3.01]),
    ],
)
def test_a_limit_bounds_the_bad_direction(limit, baseline, within, beyond):
    excesses = [Limit.parse(limit).excess(baseline, value) for value in [*within, *beyond]]

    assert [excess > 0 for excess in excesses] == [False] * len(within) + [True] * len(beyond)


@pytest.mark.parametrize("limit", ["two", "+2%%", "true", "[1]", "nan", "1e999", "''"])
def test_a_limit_that_cannot_be_read_is_refused(project, limit):
    write_project(project, "")
    with pytest.raises(BadInput, match=r"job.regression.limits.loss=.*as in \+2%"):
        plan_run(Request("config.yaml", [f"job.regression.limits.loss={limit}"], str(project)))


def test_slow_drift_adds_up_until_a_run_is_accepted(night):
    first, same, second, third = (night({"loss": loss}) for loss in (1.0, 1.0, 1.08, 1.16))

    assert (first.report.verdict, first.report.exit_code) == ("no baseline", 0)
    assert same.report.describe(same.id).startswith(
        f"Passed against the baseline {first.id}, with the same bits"
    )
    assert (second.report.verdict, second.report.same_bits) == ("passed", False)
    assert (third.report.verdict, third.report.exit_code) == ("regressed", 5)
    assert third.report.describe(third.id).splitlines()[1:3] == [
        "  element 0, loss: 1 -> 1.16 (+16%), beyond the limit of +10%",
        "First difference: element 0, step 1, rank 0, metric loss: 1.0 became 1.16, a difference of 0.16",
    ]
    accept(third.id, None)
    assert (night({"loss": 1.2}).report.baseline, check_regression(third.folder)) == (
        third.id,
        third.report,
    )
    accept(first.id, None)
    assert night({"loss": 1.2}).report.verdict == "regressed"


@pytest.mark.parametrize("logged", [{"loss": "nan"}, {"loss": "-inf"}, {"loss": "low"}, {"losss": 1}])
def test_a_value_that_is_no_number_regresses_and_sets_no_baseline(night, logged):
    before, first, after = night(logged), night({"loss": 1}), night(logged)

    assert [run.report.verdict for run in (before, first, after)] == [
        "regressed",
        "no baseline",
        "regressed",
    ]
    assert ("Did you mean losss?" in before.report.describe(before.id)) == ("losss" in logged)


def test_what_cannot_be_a_baseline_is_refused(night):
    with pytest.raises(BadInput, match="not finite"):
        accept(night({"loss": "nan"}).id, None)
    failed = night({"loss": 1}, ending=Ending.REFUSED)
    with pytest.raises(BadInput, match="it is failed"):
        accept(failed.id, None)
    assert failed.report is None


def test_each_element_and_the_reducer_are_judged_apart(night, project):
    limits = {"loss": "+10%", "accuracy": -0.01}
    write_project(project, "", reducer=True, scheduler={"num_array_jobs": 2}, regression={"limits": limits})
    night({"loss": 1}, {"loss": 10}, {"accuracy": 0.9})
    run = night({"loss": 2}, {"loss": 5}, {"accuracy": 0.85})

    assert verdicts(run) == {
        (0, "loss"): "regressed",
        (1, "loss"): "passed",
        ("reducer", "accuracy"): "regressed",
    }
    write_project(project, "", reducer=True, regression={"limits": limits})
    assert verdicts(night({"loss": 1}, {"accuracy": 0.9}))[1, "loss"] == "regressed"
    assert run.report.means == {"loss": 3.5, "accuracy": 0.85}


def test_a_timing_is_judged_only_on_the_same_hardware(night, project):
    limits = {"step_time": "+5%", "peak_memory": "+5%", "tokens/s": "-5%"}
    write_project(project, "", regression={"limits": limits}, metrics={"tokens/s": "timing"})
    night({"tokens/s": 100})
    slow, elsewhere = (night({"tokens/s": 50}, step_time=2.0, cpu=cpu) for cpu in ("a CPU", "another"))

    assert verdicts(slow) == {
        (0, "step_time"): "regressed",
        (0, "tokens/s"): "regressed",
        (0, "peak_memory"): "passed",
    }
    assert (slow.report.means["step_time"], slow.report.same_bits) == (2, True)
    assert (elsewhere.report.verdict, verdicts(elsewhere)[0, "peak_memory"]) == ("passed", "passed")
    assert (
        "step_time: 1 -> 2 (+100%), not judged, since the hardware differs: a CPU -> another"
        in elsewhere.report.describe(elsewhere.id)
    )


def test_a_measure_of_quality_is_judged_on_any_hardware_and_a_new_one_is_not_passed_in_silence(night):
    night({"loss": 1, "ms_ssim": 0.9})
    limits = ["job.regression.limits={ms_ssim: -0.01, new: 1}"]
    worse, same = (
        night({"loss": 1, "ms_ssim": each, "new": 1}, overrides=limits, cpu="another") for each in (0.1, 0.9)
    )

    assert verdicts(worse)[0, "ms_ssim"] == "regressed"
    assert same.report.describe(same.id).splitlines()[0].endswith("Not judged: new.")


def test_without_the_keys_to_its_store_a_run_does_not_start_a_new_history(night):
    report = night({"loss": 1}, overrides=["job.store.url=s3://records/any"]).report

    assert (report.exit_code, "no credentials" in report.problem, report.became_baseline_at) == (
        1,
        True,
        None,
    )


def test_the_mean_step_leaves_out_the_warm_up_and_counts_every_wait():
    timer, now = StepTimer(), 0
    for step in range(100, 112):
        timer.add(step, now)
        assert (timer.mean_s is None) == (step <= 103)
        now += 60 if step == 100 else 9 if step == 107 else 1

    assert timer.mean_s == 2


def test_an_experiment_is_judged_but_sets_no_baseline(night):
    experiment = night({"loss": 5}, overrides=["job.seed=1"])
    placed = night(
        {"loss": 1}, overrides=["job.scheduler.slurm.partition=night", "job.recovery.keep=1"], tags=["a"]
    )

    assert f"reprise accept {experiment.id}" in experiment.report.describe(experiment.id)
    report = night({"loss": 5}, overrides=["job.seed=1"]).report
    assert (report.verdict, report.baseline) == ("regressed", placed.id)
    assert report.changes[0] == "config job.seed: 0 -> 1"


def test_the_nightly_check_takes_the_scheduled_run_or_the_baseline(night, project):
    def chosen(is_scheduled=False, **options):
        request = Request("config.yaml", [], str(project), trigger=Trigger("nightly", is_scheduled, {}))
        return origin_of(None, request, **options).name.rpartition("/")[2]

    def deployed(is_scheduled, *overrides):
        trigger = Trigger("nightly", is_scheduled, {"config": "config.yaml", "overrides": ["job.seed=7"]})
        return night({"loss": 1}, overrides=overrides, trigger=trigger).id

    with pytest.raises(Unverifiable, match="has no baseline"):
        chosen(baseline=True)
    first, scheduled, by_hand = (deployed(is_scheduled, "job.seed=7") for is_scheduled in (True, True, False))
    deployed(False, "job.seed=8")
    night({"loss": 1})

    assert (chosen(True), chosen(False), chosen(baseline=True)) == (scheduled, by_hand, first)


def test_the_report_lists_the_commits(night, project):
    commit(project, "Begin")
    night({"loss": 1})
    culprit = commit(project, "Tidy up", {"notes.py": ""})

    changes = night({"loss": 2}).report.changes
    assert (changes[0], changes[-1]) == (f"commit {culprit[:10]}: Tidy up", "code notes.py: added")


def test_a_baseline_that_was_deleted_is_replaced_only_by_the_user(night):
    shutil.rmtree((first := night({"loss": 1})).root)
    bad, good = night({"loss": 2}), night({"loss": 1})

    assert (bad.report.verdict, bad.report.exit_code, bad.report.became_baseline_at) == (
        "not judged",
        4,
        None,
    )
    assert f"The baseline {first.id} is gone" in good.report.describe(good.id)
    accept(good.id, None)
    assert check_regression(bad.folder).verdict == "regressed"


def test_a_run_of_which_no_limit_could_be_applied_has_not_passed(night, project):
    write_project(project, "", regression={"limits": {"step_time": "+5%"}})
    night({"loss": 1})
    reports = [night({"loss": 1}, cpu="another").report, night({"loss": 1}, step_time=0).report]

    assert [(each.verdict, each.exit_code) for each in reports] == [("not judged", 4)] * 2


def test_the_nightly_bisection_starts_at_the_last_night_that_passed(night, project):
    *_, passed, bad = (night({"loss": loss}) for loss in (1.0, 2.0, 1.08, 1.16))
    good, latest = runs_to_bisect(None, None, Request("config.yaml", [], str(project)))
    goal = goal_in_training(Record(passed.folder), Record(bad.folder), bad.folder.configs)

    assert (good.name, latest.name, bad.report.last_passed) == (
        str(passed.root),
        str(bad.root),
        str(passed.root),
    )
    assert (goal.limit, goal.level) == ("loss", 1.0)


def test_the_baseline_is_on_s3_for_every_machine(night, s3):
    stored = s3.overrides()
    first, second = (night({"loss": loss}, overrides=stored) for loss in (1, 2))
    records = [run.folder.facts.record for run in (first, second)]
    for run in (first, second):
        shutil.rmtree(run.root)
    third = night({"loss": 2}, overrides=stored)
    assert (third.report.verdict, third.report.baseline) == ("regressed", first.id)

    accept(records[1], str(s3.credentials))
    fourth = night({"loss": 2}, overrides=stored)
    assert (fourth.report.verdict, fourth.report.baseline, fourth.report.same_bits) == (
        "passed",
        second.id,
        True,
    )
    history = history_of(job_of(fourth.folder.config))
    assert [(each.regression, each.metrics["loss"]) for each in history] == [
        ("no baseline", 1),
        ("regressed", 2),
        ("regressed", 2),
        ("passed", 2),
    ]

    config = s3.read(f"{records[1]}/config.yaml")
    s3.delete(f"{records[1]}/config.yaml")
    unread = night({"loss": 9}, overrides=stored)
    assert (unread.report.exit_code, unread.report.became_baseline_at) == (1, None)
    s3.write(f"{records[1]}/config.yaml", config)
    assert check_regression(unread.folder).verdict == "regressed"
