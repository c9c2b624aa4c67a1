import sys
from pathlib import Path

from hypothesis import given, settings, strategies

from prefect_reprise.tasks.schedulers.batch_script import render, submit_environment
from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.cluster import Partition

PARTITION = Partition(
    "learn", is_default=True, max_minutes=2880, cpus_per_node=48, mem_mb=500_000, has_gpus=True
)


def script(device_type="cuda", stage=Stage.ARRAY, reducer=None, **slurm):
    scheduler = {"num_nodes": 2, "ranks_per_node": 8, "slurm": slurm, "reducer": reducer or {}}
    job = Job(run_name="my run", device_type=device_type, scheduler=scheduler)
    return render(
        RunFolder(Path("/my runs/100%/ID")),
        job,
        Allocation(number=3, generation=0, stage=stage),
        PARTITION,
    )


def test_the_two_node_script_is_unchanged(monkeypatch):
    monkeypatch.setattr(sys, "executable", "python")
    extra = {"exclusive": True, "contiguous": False, "mail_user": "team@example.org"}

    rendered = script(constraint="a100|h100", setup=["module load cuda"], additional_parameters=extra)
    assert rendered == (Path(__file__).parent / "golden/two_nodes.sbatch").read_text()


def test_defaults_give_way():
    assert "--gpus-per-node" not in script(additional_parameters={"gres": "gpu:a100:8"})
    assert "--mem=0\n" in script(mem_gb=0)
    assert not any(option in script("cpu") for option in ("--mem", "--cpus", "--gpus"))


def test_the_reducer_gets_one_node_and_keeps_the_rest():
    rendered = script(
        stage=Stage.REDUCER, reducer={"slurm": {"time": "1:00:00"}}, additional_parameters={"nice": 0}
    )

    assert all(f"#SBATCH --{option}\n" in rendered for option in ("nodes=1", "time=60", "nice=0"))
    assert "dask_worker" not in rendered


def test_the_submitters_job_stays_out_of_the_new_one():
    kept = {"SLURM_CONF": "a", "PATH": "b", "SBATCH_QOS": "c"}
    leaking = [
        "SLURM_CPU_BIND",
        "SRUN_CPUS_PER_TASK",
        "RANK",
        "PREFECT_API_KEY",
        "SBATCH_ACCOUNT",
        "SBATCH_EXPORT",
    ]

    assert submit_environment(script(account="ours"), kept | dict.fromkeys(leaking, "x")) == kept


def test_a_reducer_can_do_without_gpus():
    rendered = script(stage=Stage.REDUCER, reducer={"slurm": {"gpus_per_node": 0}})

    assert not any(option in rendered for option in ("--mem", "--cpus", "--gpus"))


ONE_LINE = strategies.text(strategies.characters(exclude_categories=["Cc", "Cs"]), min_size=1, max_size=20)
AWKWARD = ONE_LINE | strategies.text("a '\"\\#$`;%&|(){}*=-", min_size=1, max_size=12)


@given(comment=AWKWARD, folder=AWKWARD.filter(lambda text: text != "." and "/" not in text))
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_any_text_reaches_slurm_and_the_supervisor_as_it_is(cluster, tmp_path_factory, comment, folder):
    """The real sbatch reads the directive, and the real bash the command."""
    path, root = tmp_path_factory.mktemp("script") / "job.sbatch", Path("/runs", folder)
    slurm = {"additional_parameters": {"comment": comment, "hold": True}}
    job = Job(run_name="any", scheduler={"launcher": "sbatch", "slurm": slurm})
    rendered = render(RunFolder(root), job, Allocation(number=0, generation=0, stage=Stage.REDUCER), None)
    path.write_text(rendered)
    job_id = cluster.call("sbatch", "--parsable", path).strip()
    queued = cluster.call("squeue", "-h", "-j", job_id, "-o", "%k\n%Z")
    cluster.call("scancel", job_id)

    assert queued == f"{comment}\n{root}\n"
    assert cluster.call("bash", "-c", rendered.replace("\nexec ", "\nprintf '%s\\n' ")).endswith(
        f"\n{root}\n0\n"
    )
