"""Verdicts on records that are written by hand."""

import gzip
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import tarfile
import time
import uuid
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from omegaconf import OmegaConf

from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.history import latest_success
from prefect_reprise.tasks.runs.launch import draft_plan
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, plan_rerun
from prefect_reprise.tasks.verify.compare import compare
from prefect_reprise.tasks.verify.contents.parts import parts_of
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.outputs.journal import Journal, Kind
from rank_runtime.record.entries import Ending
from rank_runtime.record.facts import Rerun
from rank_runtime.record.files import write_atomically
from tests.support.by_hand import end
from tests.support.user import Run
from tests.support.without_prefect import prepare, write_project


@pytest.fixture
def record(project):
    write_project(project, "", ranks=2, verify={"ignore": ["*time*", "plots"]})

    def make(*overrides, ranks=(), files=None, ending=Ending.SUCCEEDED):
        """`ranks` holds, for each rank, what it logged at each step."""
        run = end(prepare(project, *overrides), ending)
        for rank, steps in enumerate(ranks):
            rows = (json.dumps({"step": step, "values": values}) + "\n" for step, values in enumerate(steps))
            write_atomically(run.folder.metrics(0, rank), "".join(rows))
        for name, content in (files or {}).items():
            write_atomically(run.folder.results / name, content)
        return Record(run.folder)

    return make


def losses(*values):
    return [{"loss": value} for value in values]


def test_nothing_to_compare_is_unverifiable(record):
    ignored = {"ranks": [[{"step_time": 1}]], "files": {"plots/a.png": "x", "empty": ""}}
    verdict = compare(record(**ignored), record(**ignored))

    assert verdict.answer == "unverifiable"
    assert "nothing to compare" in verdict.reason


@pytest.mark.parametrize(
    ("before", "after", "answer"),
    [
        (losses("nan", 0.1), losses("nan", 0.1), "identical"),
        (losses(0.0), losses(-0.0), "diverged"),
        (losses(0.1), losses(np.nextafter(0.1, 1)), "diverged"),
        (losses(1, 2), losses(1), "diverged"),
        ([{"loss": 1}], [{"loss": 1, "new": 2}], "diverged"),
    ],
)
def test_values_are_compared_by_their_bits(record, before, after, answer):
    assert compare(record(ranks=[before]), record(ranks=[after])).answer == answer


def test_a_value_of_one_rank_says_more_than_one_that_all_share(record):
    before = [[{"mean": 1, "own": 1}]] * 2
    after = [[{"mean": 2, "own": 1}], [{"mean": 2, "own": 3}]]
    found = compare(record(ranks=before), record(ranks=after)).first_divergence

    assert (found.rank, found.name, found.size) == (1, "own", 2)


def test_a_run_that_failed_can_diverge_but_never_be_identical(record):
    whole = record(ranks=[losses(1, 2, 3)])

    assert compare(whole, record(ranks=[losses(1, 2)], ending=Ending.REFUSED)).answer == "unverifiable"
    assert compare(whole, record(ranks=[losses(1, 5)], ending=Ending.REFUSED)).first_divergence.step == 1


def test_a_tolerance_is_never_called_identical(record):
    first = record(ranks=[losses(100.0)])
    answers = [
        compare(first, record(ranks=[losses(value)]), 0.01).answer for value in (100.0, 100.5, 102.0, "nan")
    ]

    assert answers == ["close", "close", "diverged", "diverged"]


def test_changes_to_config_and_code_are_named(record, project):
    before = record(ranks=[losses(1)])
    (project / "mine.py").write_text("# edited")
    changes = compare(before, record("job.seed=3", ranks=[losses(2)])).changes

    assert changes == ["code mine.py: edited", "config job.seed: 0 -> 3"]


def packed(kind, value, variant):
    """The same content gives other bytes for each `variant`."""
    file = io.BytesIO()
    text = f"score {value}".encode()
    if kind == "gz":
        return gzip.compress(text, mtime=variant)
    if kind == "json":
        return json.dumps({"score": value, "wall_time": variant}, indent=variant).encode()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo("inner", (2000 + variant, 1, 1, 0, 0, 0)), text)
    elif kind == "tar.gz":
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            member = tarfile.TarInfo("inner")
            member.size, member.mtime = len(text), variant
            archive.addfile(member, io.BytesIO(text))
    elif kind == "npz":
        (np.savez if variant == 1 else np.savez_compressed)(file, inner=np.array([1, value]))
    else:
        padded = torch.tensor([1, value, variant], dtype=torch.bfloat16)
        torch.save({"inner": padded[:2]}, file, _use_new_zipfile_serialization=kind == "pt")
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("gz", ""),
        ("json", "/score"),
        ("zip", "/inner"),
        ("tar.gz", "/inner"),
        ("npz", "/inner.npy"),
        ("pt", "/inner"),
        ("old.pt", "/inner"),
    ],
)
def test_files_are_compared_by_their_content(record, kind, part):
    name = f"out.{kind}"
    first, same, other = (record(files={name: packed(kind, *each)}) for each in ((2, 1), (2, 2), (4, 1)))

    assert packed(kind, 2, 1) != packed(kind, 2, 2)
    assert compare(first, same).answer == "identical"
    assert compare(first, other).first_divergence.name == f"results/{name}{part}"


def test_safetensors_name_their_tensor(record):
    def file(value):
        header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
        return {"m.safetensors": len(header).to_bytes(8, "little") + header + np.float32(value).tobytes()}

    found = compare(record(files=file(1)), record(files=file(1.5))).first_divergence
    assert (found.name, found.size) == ("results/m.safetensors/w", 0.5)


def test_the_nightly_takes_the_latest_success_and_never_a_rerun(record, project):
    job = draft_plan(Request("config.yaml", [], str(project)), Site()).job
    with pytest.raises(Unverifiable, match="no successful run"):
        latest_success(job)
    _, latest, _, _ = record(), record(), record(ending=Ending.REFUSED), record("job.group=other")
    rerun = create_run(plan_rerun(Origin(str(latest.folder.root)), RerunOptions()))
    end(Run(rerun.root))

    assert rerun.facts.rerun == Rerun(str(latest.folder.root), latest.folder.facts.run_id)
    assert latest_success(job) == str(latest.folder.root)


def test_a_rerun_takes_secrets_from_its_own_environment(record, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the-first-token")
    original = record("+runner.token=the-first-token", r"+runner.literal=\${kept}").folder
    monkeypatch.setenv("HF_TOKEN", "the-second-token")
    rerun = create_run(plan_rerun(Origin(str(original.root)), RerunOptions()))

    assert rerun.config == original.config
    assert rerun.config["runner"]["token"] == "${oc.env:HF_TOKEN}"
    assert "-token" not in original.launch_info_file.read_text()


def write_rows(path, *rows):
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))


def test_evidence_is_needed_of_every_element_and_every_tensor(record):
    def two_elements():
        made = record("job.scheduler.num_array_jobs=2", ranks=[losses(1)])
        end(Run(made.folder.root), element=1)
        return made

    assert "nothing to compare in element 1" in compare(two_elements(), two_elements()).reason
    assert compare(record(ranks=[losses(1)]), two_elements(), tolerance=0.1).answer == "unverifiable"

    first, second, same = record(), record(), {"digest": "0", "norm": 1}
    write_rows(first.folder.fingerprints(0, 0), {"step": None, "tensors": {"a": same}})
    write_rows(second.folder.fingerprints(0, 0), {"step": None, "tensors": {"a": same, "b": same}})
    assert compare(first, second).first_divergence.name == "b"


def test_the_rank_that_drew_differently_is_named_although_only_rank_0_logs(record):
    runs = [record(ranks=[losses(value)]) for value in (1, 2)]
    for run, digests in zip(runs, ("aa", "ab"), strict=True):
        for rank, digest in enumerate(digests):
            write_rows(run.folder.fingerprints(0, rank), {"step": 0, "generators": {"torch": digest}})

    found = compare(*runs).first_divergence
    assert (found.rank, found.kind, found.name) == (1, "generator", "torch")


def test_every_array_of_a_file_counts_and_nan_is_like_nan(record):
    def file(first, second):
        saved = io.BytesIO()
        for array in ([np.nan, first], [second]):
            np.save(saved, array)
        return record(files={"a.npy": saved.getvalue()})

    assert compare(file(1, 1), file(1, 2)).answer == "diverged"
    assert compare(file(1, 1), file(1.001, 1), tolerance=0.01).answer == "close"


def test_a_runs_own_id_is_no_difference_and_damage_is_named(record):
    runs = [record(), record()]
    for run in (each.folder for each in runs):
        write_rows(run.metrics(0, 0), {"step": 0, "values": {"saved": f"{run.results}/m"}})
        (run.results / f"m-{run.facts.run_id}.txt").write_text(run.facts.run_id)
    assert compare(*runs).answer == "identical"

    runs[0].folder.metrics(0, 0).write_text("{\n")
    with pytest.raises(BadInput, match=r"rank-000000\.jsonl is damaged"):
        compare(*runs)


def test_the_config_follows_an_absolute_input_that_has_moved(record, tmp_path):
    (tmp_path / "old").mkdir()
    original = record(f"job.inputs=[{tmp_path}/old]", f"+runner.data={tmp_path}/old/train").folder
    (tmp_path / "old").rename(tmp_path / "new")
    origin = Origin(str(original.root), [f"job.inputs=[{tmp_path}/new]"])
    rerun = create_run(plan_rerun(origin, RerunOptions()))

    assert rerun.config["runner"]["data"] == f"{tmp_path}/new/train"


@pytest.mark.parametrize(
    ("norm", "tolerance", "answer"),
    [
        (2.0000001, None, "unverifiable"),
        (2.5, None, "diverged"),
        ("inf", None, "unverifiable"),
        (2.0000001, 1e-5, "close"),
    ],
)
def test_a_digest_from_a_gpu_says_nothing_of_one_from_the_host(record, norm, tolerance, answer):
    first, second = (record(ranks=[losses(1)]) for _ in range(2))
    for each, tensor in (
        (first, {"digest": "0a", "norm": 2.0}),
        (second, {"digest": "gpu:0a", "norm": norm}),
    ):
        write_atomically(
            each.folder.fingerprints(0, 0), json.dumps({"step": 0, "tensors": {"w": tensor}}) + "\n"
        )

    assert compare(first, second, tolerance).answer == answer


def test_norms_that_have_overflowed_are_not_close(record):
    runs = [record(), record()]
    for digest, each in enumerate(runs):
        row = {"step": 0, "tensors": {"w": {"digest": str(digest), "norm": "inf"}}}
        write_atomically(each.folder.fingerprints(0, 0), json.dumps(row) + "\n")

    assert compare(*runs, 0.1).answer == "diverged"


def test_a_rerun_gets_its_originals_choices_of_kernels_and_none_of_their_code(record):
    original = record().folder
    for name in ("ab/kernel.best_config", "ab/kernel.py"):
        write_atomically(original.compile_cache / name, "{}")
    rerun = create_run(plan_rerun(Origin(str(original.root)), RerunOptions()))

    assert [path.name for path in rerun.compile_cache.glob("*/*")] == ["kernel.best_config"]


def saved(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def test_timings_are_listed_after_the_weights_with_the_line_that_ignores_them(record):
    def as_hugging_face_saves(seconds, weight=1.0):
        speeds = {
            "train_loss": 0.5,
            "train_samples_per_second": 8 / seconds,
            "train_steps_per_second": 1 / seconds,
        }
        board = time.strftime(
            f"runs/%b%d_%H-%M-0{seconds}_host/events.out.tfevents.{time.time():.0f}.host.{seconds}4321.0"
        )
        files = {
            "all_results.json": json.dumps(speeds),
            "trainer_state.json": json.dumps({"log_history": [speeds]}),
        }
        return record(
            files=files | {board: os.urandom(8), "pytorch_model.bin": saved({"w": torch.tensor([weight])})}
        )

    runs = as_hugging_face_saves(1), as_hugging_face_saves(2)
    verdict = compare(*runs)
    assert (verdict.answer, verdict.trained_state, verdict.num_differences) == ("diverged", "identical", 5)
    *_, line = verdict.describe().splitlines()
    again = compare(*runs, ignore=yaml.safe_load(line)["ignore"])
    assert again.answer == "identical"
    assert ["results/all_results.json/train_steps_per_second"] in again.ignored.values()

    other = compare(runs[0], as_hugging_face_saves(2, weight=2.0))
    assert (other.first_divergence.name, other.trained_state) == ("results/pytorch_model.bin/w", "diverged")
    assert other.suggested_ignore is None


@pytest.mark.parametrize(
    ("pattern", "answer"),
    [("*time*", "diverged"), ("*embed*", "diverged"), ("ema/*time*", "identical"), ("*.weight", "identical")],
)
def test_only_a_deliberate_pattern_hides_a_weight(record, pattern, answer):
    runs = [record(ranks=[losses(1)]), record(ranks=[losses(1)])]
    for digest, each in enumerate(runs):
        tensors = {"ema/time_embed.weight": {"digest": str(digest), "norm": 1.0}}
        write_rows(each.folder.fingerprints(0, 0), {"step": 0, "tensors": tensors})

    assert compare(*runs, ignore=[pattern]).answer == answer


@pytest.mark.parametrize(
    ("writers", "answer"), [([], "unverifiable"), ([0, 0, 1], "unverifiable"), ([2, 0, 1], "identical")]
)
def test_a_result_is_evidence_only_of_the_element_that_wrote_it(record, writers, answer):
    names = ["m-0", "m-1", "m-2"]
    runs = [record("job.scheduler.num_array_jobs=3", files=dict.fromkeys(names, "1")) for _ in range(2)]
    for run in runs:
        for element, name in zip(writers, names, strict=False):
            Journal(run.folder, element).add(Kind.REPLACED, f"results/{name}")
        for element in (1, 2):
            end(Run(run.folder.root), element=element)

    assert compare(*runs).answer == answer


def test_folders_and_logs_that_hold_the_time_pair_up_and_dates_in_data_do_not(record):
    def as_hydra_saves(second, loss=1):
        folder, now = (
            time.strftime(f"outputs/%Y-%m-%d/%H-%M-0{second}"),
            time.strftime(f"%F %H:%M:0{second},123"),
        )
        return record(
            files={f"{folder}/.hydra/hydra.yaml": f"dir: {folder}", f"{folder}/a.log": f"[{now}] {loss}"}
        )

    assert compare(as_hydra_saves(1), as_hydra_saves(2)).answer == "identical"
    assert compare(as_hydra_saves(1), as_hydra_saves(2, loss=2)).answer == "diverged"
    assert compare(*(record(files={f"2020-01-0{day}.csv": "1"}) for day in (1, 2))).answer == "diverged"


def test_a_short_id_neither_makes_a_difference_nor_hides_one(record):
    def with_id(run_id, score):
        made = record(f"job.timestamp_id='{run_id}'", files={"score.txt": score})
        (made.folder.results / "where.txt").write_text(f"a 1 2 b {made.folder.results}")
        return made

    assert compare(with_id("a", "1"), with_id("ab", "1")).answer == "identical"
    assert compare(with_id("1", "1"), with_id("2", "2")).answer == "diverged"


def test_a_pickle_is_read_without_running_it(record, tmp_path):
    class Mark:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    found = compare(
        *(record(files={"a.pkl": pickle.dumps([Mark(), value])}) for value in (1, 2))
    ).first_divergence

    assert (found.name, (tmp_path / "ran").exists()) == ("results/a.pkl/1", False)


def test_checkpoints_that_do_not_pair_up_are_no_evidence_of_sameness(record):
    runs = [record(ranks=[losses(1)]) for _ in range(2)]
    for number, each in enumerate(runs):
        write_atomically(each.folder.checkpoints(0).runner / f"loss={number}.pt", "weights")
        write_atomically(each.folder.checkpoints(0).runner / "hparams.yaml", "lr: 1")

    assert compare(*runs).answer == "unverifiable"


@pytest.mark.parametrize("pack", [saved, pickle.dumps], ids=["torch", "pickle"])
def test_weights_are_known_by_their_content(record, pack):
    tensors = [torch.tensor([value]) for value in (1.0, 1.0, 2.0)]
    first, same, other = (record(files={"checkpoint.tar": pack({"time_embed": each})}) for each in tensors)

    assert compare(first, same).answer == "identical"
    assert compare(first, other).trained_state == "diverged"


def test_a_pickled_config_is_compared_by_its_values_although_its_nodes_know_their_parents(tmp_path):
    def parts(value):
        (tmp_path / "a.pkl").write_bytes(
            pickle.dumps(OmegaConf.create({"data": {"size": value, "other": 0}}))
        )
        return dict(parts_of("a.pkl", tmp_path / "a.pkl"))

    first, second = parts(1), parts(2)
    assert [name for name in first if repr(first[name]) != repr(second[name])] == [
        "a.pkl/_content/data/_content/size/_val"
    ]


def with_report(made, **report):
    facts = {"host": "here", "world_size": 2, "threads": 1} | report
    write_atomically(made.folder.cluster_env(0, 0), yaml.safe_dump(facts))
    return made


def test_a_package_is_a_cause_only_if_the_run_has_imported_it_and_nothing_else_has_changed(record):
    def run(loss, *overrides, **packages):
        packages = {"pyyaml": "1", "unrelated": "1"} | packages
        return with_report(record(*overrides, ranks=[losses(loss)]), packages=packages, imported=["yaml"])

    first = run(1)
    edited = compare(first, run(2, "job.seed=1", pyyaml="2"))

    assert compare(first, run(2, unrelated="2")).likely_cause is None
    assert "package pyyaml: 1 -> 2" in compare(first, run(2, pyyaml="2", unrelated="2")).likely_cause
    assert (edited.likely_cause, edited.changes) == (
        None,
        ["config job.seed: 0 -> 1", "package pyyaml: 1 -> 2"],
    )


def test_a_value_is_a_timing_only_if_it_is_declared_and_cannot_hide_the_first_cause(record):
    def run(speed, *overrides, weights="aaa"):
        made = record(*overrides, ranks=[[{"tokens_per_s": speed, "loss": ord(each)} for each in weights]])
        rows = (
            {"step": at, "tensors": {"w": {"digest": each, "norm": 1.0}}} for at, each in enumerate(weights)
        )
        write_rows(made.folder.fingerprints(0, 0), *rows)
        (made.folder.results / "log.csv").write_text(f"tokens_per_s,loss\n{speed}.5,0.5\n")
        return made

    undeclared = compare(first := run(1), run(2))

    assert (undeclared.answer, undeclared.suggested_timings) == ("diverged", ["tokens_per_s"])
    assert undeclared.describe().endswith('metrics: {"tokens_per_s": "timing"}')
    assert compare(first, run(2, "job.metrics.tokens_per_s=timing")).answer == "identical"
    assert compare(first, run(2, weights="aab")).reason.startswith("element 0, step 2, rank 0, metric loss")


def tensorboard_file(now, *values):
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    events = (
        struct.pack("<BdBB", 9, now, 16, step)
        + field(5, field(1, field(1, b"acc") + struct.pack("<Bf", 21, value)))
        for step, value in enumerate(values)
    )
    return b"".join(struct.pack("<QI", len(each), 0) + each + bytes(4) for each in events)


def test_files_of_trackers_pair_up_and_are_compared_by_their_values(record):
    def run(number, *values):
        now, ids = int(time.time()) + number, sorted(uuid.uuid4().hex for _ in range(2))[:: (-1) ** number]
        board = time.strftime(
            f"runs/%b%d_%H-%M-0{number}_node{number}/events.out.tfevents.{now}.node{number}.7{number}.0"
        )
        files = {f"mlruns/0/{each}/metrics/acc": f"{now} {seed}.5 0\n" for seed, each in enumerate(ids)}
        files |= {board: tensorboard_file(now, *values), f"mlruns/0/{ids[0]}/meta.yaml": f"start_time: {now}"}
        return with_report(record(files=files), host=f"node{number}")

    first = run(1, 0.5, 0.25)
    other = compare(first, run(2, 0.5, 0.75))

    assert compare(first, run(2, 0.5, 0.25)).answer == "identical"
    assert other.reason.endswith("/acc: in its entry 2, 0.25 became 0.75, a difference of 0.5")
    assert compare(first, run(2, 0.5)).answer == "diverged"
    assert compare(run(3, 0.5, 1), run(4, 0.5, 2), ignore=other.suggested_ignore).answer == "identical"


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.int8, torch.bool, torch.float8_e4m3fn, torch.uint16]
)
@pytest.mark.parametrize("kind", ["pt", "legacy", "pickle", "safetensors"])
def test_a_tensor_is_read_as_torch_would(tmp_path, dtype, kind):
    whole = (torch.arange(24).reshape(4, 6) % 5).to(dtype)
    tensors = {"whole": whole, "view": whole[1:, 2:].T, "empty": whole[:0], "one": whole[1, 1]}
    path = tmp_path / f"a.{kind}"
    if kind == "safetensors":
        safetensors.torch.save_file({name: each.contiguous().clone() for name, each in tensors.items()}, path)
    elif kind == "pickle":
        path.write_bytes(pickle.dumps(tensors))
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=kind == "pt")
    parts = dict(parts_of(path.name, path))

    for name, each in tensors.items():
        found = parts[f"{path.name}/{name}"]
        expected = each.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        assert (found.shape, found.tobytes()) == (each.shape, expected)


@pytest.mark.slow
def test_large_files_are_compared_in_little_memory(record):
    runs, values = [record(), record()], torch.zeros(50_000_000)
    for number, each in enumerate(runs):
        values[-1] = number
        torch.save({"w": values}, each.folder.results / "model.pt")
    code = "import runpy; runpy.run_module('prefect_reprise.tasks.verify.apart', run_name='__main__')\n"
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-c", code, *(each.folder.root for each in runs), "null"]
    verdict, peak_kb = subprocess.check_output(command, text=True).splitlines()

    assert "1 of 50000000 values differ" in json.loads(verdict)["reason"]
    assert int(peak_kb) < 180_000  # Each file has 200 MB.
