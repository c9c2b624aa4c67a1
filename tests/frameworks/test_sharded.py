"""Unedited FSDP and DeepSpeed scripts end as under torchrun, and their forks go on with other ranks."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from rank_runtime.record.files import to_yaml
from tests.support.user import PROJECTS, Run, finish
from tests.support.waiting import wait_for
from tests.support.without_prefect import (
    PRELOAD_FRAMEWORKS,
    carry_out,
    fork,
    prepare,
    prepare_script,
    warnings_of,
    write_files,
)

pytestmark = pytest.mark.slow
QUICK = ["plain fsdp2", "plain fsdp-orig", "trainer fsdp2", "lightning fsdp"]
# DeepSpeed compiles an extension when it first starts, and takes ten seconds to import.
LONG = [
    *("plain fsdp", "trainer fsdp", "lightning fsdp2", "accelerate fsdp2", "accelerate fsdp"),
    *(
        "plain zero1",
        "plain zero2-bf16",
        "plain zero3",
        "trainer zero3",
        "accelerate zero2",
        "lightning zero2",
    ),
]
CHOSEN = os.environ.get("TEST_SHARDED", "")


def cases(quick, long):
    marked = [*quick, *(pytest.param(each, marks=pytest.mark.long) for each in long)]
    return [each for each, name in zip(marked, [*quick, *long], strict=True) if re.search(CHOSEN, name)]


@pytest.fixture(autouse=True)
def script(project):
    shutil.copy(PROJECTS / "sharded/train.py", project)


def result(run, element=0):
    return json.loads((run.folder.work(element) / "result.json").read_text())


@pytest.mark.parametrize("case", cases(QUICK, LONG))
def test_it_is_preempted_and_killed_and_ends_as_an_unbroken_run(project, case):
    job = {"scheduler": {"ranks_per_node": 2, "max_parallel": 1}, "recovery": {"checkpoint_every_steps": 4}}
    script = {"file": "train.py", "args": case.split(), "adapt": "auto"}
    entries = [
        {"config": {"script": {"adapt": "off"}}},
        {"config": {"script": {"args": [*case.split(), "3", "TERM@9", "KILL@7"]}}},
    ]
    (project / "config.yaml").write_text(to_yaml({"job": job, "script": script}))
    (project / "sweep.yaml").write_text(to_yaml({"array": entries}))
    run = carry_out(prepare(project, *[PRELOAD_FRAMEWORKS] * ("plain" not in case), array="sweep.yaml"))

    assert [each.proof for each in run.restarts(1)] == ["exact", "exact"], run.restarts(1)
    assert (result(run, 1), warnings_of(run)) == (result(run, 0), "")


def test_a_teacher_that_stays_gathered_and_a_norm_that_is_not_summed(project):
    source = """
    import copy, json, os, signal, time, torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group()
    torch.manual_seed(0)
    model, mesh = torch.nn.Linear(4, 4), init_device_mesh("cpu", (2,))
    teacher = fully_shard(copy.deepcopy(model), mesh=mesh)
    optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), 0.1)
    shards, norms = [*teacher.parameters()], 0
    for step in range(12):
        with torch.no_grad():
            target = teacher(x := torch.randn(3, 4)) + 1
        (loss := (model(x) - target).square().mean()).backward()
        norms = norms + torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(shards, [*model.parameters()], 0.5)
        if (str(step), "0") == (os.environ["STOP_AT"], os.environ["TORCHELASTIC_RESTART_COUNT"]):
            os.kill(os.getpid(), signal.SIGTERM), time.sleep(0.6)
    found = [loss.item(), norms.full_tensor().item(), shards[1].full_tensor().tolist()]
    if torch.distributed.get_rank() == 0:
        json.dump(found, open("result.json", "w"))
    """
    write_files(project, {"train.py": source})
    common = "job.scheduler.ranks_per_node=2", "job.recovery.checkpoint_every_steps=4"
    alone = carry_out(prepare_script(project, *common, "job.env.STOP_AT=never", "script.adapt=off"))
    hurt = carry_out(prepare_script(project, *common, "job.env.STOP_AT=5"))

    assert (hurt.proofs(), result(hurt)) == (["exact"], result(alone))


@pytest.mark.long
def test_a_script_that_is_left_alone_has_the_bits_of_torchrun(project):
    run = carry_out(prepare_script(project, "job.scheduler.ranks_per_node=2", arguments=["plain", "fsdp2"]))
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, "-m", *torchrun, "train.py", "plain", "fsdp2"], cwd=project, check=True)

    assert result(run) == json.loads((project / "result.json").read_text())


@pytest.mark.parametrize(
    "case",
    cases(
        ["plain fsdp2", "plain fsdp-orig"],
        ["plain fsdp", "plain zero2", "plain zero3", "lightning fsdp2", "trainer fsdp2", "lightning zero2"],
    ),
)
def test_a_fork_on_more_ranks_goes_on_as_its_parent_did(project, case):
    """The ranks share a batch of 12, so only the order of the sums differs."""
    overrides = "job.recovery={checkpoint_every_steps:8,keep:9}", "job.env.DROPOUT=0"
    parent = carry_out(
        prepare_script(project, "job.scheduler.ranks_per_node=2", *overrides, arguments=case.split())
    )
    child = fork(parent, "job.scheduler.ranks_per_node=3", from_step=8)

    assert child.heartbeat().first_step == 8
    assert result(child)[0] == pytest.approx(result(parent)[0], rel=1e-4)


@pytest.mark.parametrize("case", cases(["plain fsdp2"], ["lightning fsdp2"]))
def test_a_fork_with_a_larger_batch_uses_each_sample_once_through_a_resume(project, case):
    overrides = "job.recovery={checkpoint_every_steps:2,keep:9}", "job.scheduler.ranks_per_node=2"
    parent = carry_out(prepare_script(project, *overrides, arguments=[*case.split(), "1"]))
    used = [
        int(each)
        for path in parent.folder.work(0).glob("seen-*")
        for line in path.read_text().splitlines()[:2]
        for each in line.split()
    ]
    changes = "job.scheduler.ranks_per_node=1", "job.env.BATCH_SIZE=7", "job.env.FAULTS=TERM@3"
    child = fork(parent, *changes, from_step=2)
    lines = (child.folder.work(0) / "seen-0.txt").read_text().splitlines()
    own = [each for line in lines[-len(child.metrics()) :] for each in line.split()]

    assert child.proofs() == ["exact"]
    assert Counter([*used, *map(int, own)]) == Counter(range(72))


@pytest.mark.long
def test_on_two_nodes_it_is_preempted_by_slurm_and_its_rerun_is_identical(slurm, shell, project):
    shape = "job.scheduler.num_nodes=2", "job.scheduler.ranks_per_node=1"
    command = shell.with_own_torch().start(
        "reprise", "run", "train.py", *shape, "--", "plain", "fsdp2", "150"
    )
    (run := Run.appearing_in(project / "runs")).wait_for_step(20)
    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    slurm.call("scancel", urgent)
    finish(command)

    assert ([each.cause for each in run.outcomes()], run.proofs()) == (["preemption", "none"], ["exact"])
    assert "identical" in shell.reprise("rerun", "last").stdout.split()
