"""A config as fairchem's users write it."""

import pytest

from rank_runtime.errors import BadInput
from tests.support.without_prefect import carry_out, prepare, write_files, write_project

CONFIG = """
defaults: [{job: local}, _self_]
out: ${job.metadata.results_dir}/${job.timestamp_id}
runner:
  _target_: mine.Runner
  out: ${out}
  part: {mpi_split: [a, b], mpi_repeat: 2}
"""
JOB = """
timestamp_id: my-run
device_type: CPU
runner_state_path: start
metadata: {commit: stale}
graph_parallel: {group_size: 2}
logger: {_target_: mine.logger, _partial_: true, entity: team}
on_process_group: {_target_: mine.hook}
scheduler: {mode: LOCAL, num_nodes: 2, ranks_per_node: 2, rdzv_backend: c10d, use_ray: false}
"""
CODE = """
SEEN = {}

def logger(config, run_id, run_name, log_dir, entity):
    SEEN["logger"] = [type(config).__name__, run_id, run_name, entity]

def hook():
    ctx = rt.context()
    SEEN["groups"] = [dist.get_process_group_ranks(group) for group in (ctx.graph_group, ctx.data_group)]

class Runner:
    def __init__(self, **arguments):
        assert "groups" in SEEN
        SEEN.update(arguments)

    def load_state(self, path):
        SEEN["state"] = path

    def run(self):
        self.job_config.seed = 5
        report(**SEEN, has_config=os.path.exists(self.job_config.metadata.config_path))
"""


@pytest.fixture
def project(project):
    write_project(project, CODE)
    write_files(project, {"config.yaml": CONFIG, "job/local.yaml": JOB, "start": ""})
    return project


@pytest.mark.slow
def test_its_keys_graph_parallel_groups_and_a_split_across_four_ranks(project):
    run = carry_out(prepare(project))
    ranks = [run.result(f"0-{rank}.json") for rank in range(4)]

    assert [rank["groups"] for rank in ranks] == [
        [[0, 1], [0, 2]],
        [[0, 1], [1, 3]],
        [[2, 3], [0, 2]],
        [[2, 3], [1, 3]],
    ]
    assert [rank["part"] for rank in ranks] == ["a", "a", "b", "b"]
    assert [rank.get("logger") for rank in ranks] == [["dict", "my-run", "config", "team"], None, None, None]
    out, state = f"{project}/runs/my-run/results/my-run", str(project / "start")
    assert (ranks[3]["out"], ranks[3]["state"], ranks[3]["has_config"]) == (out, state, True)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("job.scheduler.use_ray=true", "no Ray mode"),
        ("job.graph_parallel.group_size=3", "does not divide the 4 ranks"),
        ("job.runner_state_path=none", "does not exist"),
        ("job.seed=1", "my-run exists"),
    ],
)
def test_what_is_refused(project, override, words):
    prepare(project)
    with pytest.raises(BadInput, match=words):
        prepare(project, override)
    assert (project / "runs/my-run/run.json").exists()


def test_without_an_id_of_its_own_the_runs_is_bound_in_the_rank(project):
    config = prepare(project, "job.timestamp_id=null").folder.config

    assert config["runner"]["out"] == "${job.metadata.results_dir}/${job.metadata.run_id}"
