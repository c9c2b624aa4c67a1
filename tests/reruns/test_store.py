"""The S3 copy, on a real server."""

import io
import json
import random
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.credentials
import pytest
import yaml
from botocore.exceptions import ResponseStreamingError

from prefect_reprise.tasks import control
from prefect_reprise.tasks.publish import begin_record, publish
from prefect_reprise.tasks.records import Record, StoredRecord
from prefect_reprise.tasks.runs.continuation import plan_continuation
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.history import latest_success
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, original_of, plan_rerun
from prefect_reprise.tasks.status.summary import history_entry, summarize
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Cancel, Note
from rank_runtime.record.files import digest_of
from rank_runtime.s3.content import Content
from rank_runtime.s3.history import add_entry
from rank_runtime.s3.mirror import Mirror, UploadCheck
from rank_runtime.s3.store import JobStore, Store, StoreError, job_url
from tests.support.faulty import CRAWLING, Trial, assert_same_training
from tests.support.user import Run
from tests.support.waiting import wait_for
from tests.support.without_prefect import carry_out, prepare, train, warnings_of, write_files, write_project

ONE_RANK = ["job.scheduler.mode=local", "job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1"]


@pytest.fixture
def stored(project, s3):
    """A run that never trained, with its whole record in the bucket."""
    write_project(project, "")
    run = prepare(project, *s3.overrides())
    write_files(run.folder.results, {"score.txt": "1"})
    run.ledger.add(Cancel(generation=0))
    publish(run.folder)
    return run


def rerun(run, s3, tmp_path):
    origin = Origin(run.folder.facts.record, [], str(s3.credentials), str(tmp_path))
    return create_run(plan_rerun(origin, RerunOptions()))


@pytest.mark.long
def test_an_outage_changes_nothing_in_the_training_and_sync_repairs_it(s3, shell):
    trial = Trial(shell)
    clean = carry_out(prepare(trial.project, *trial.overrides, *ONE_RANK, "job.run_dir=../clean"))
    trial.crawl()
    run = trial.start(*ONE_RANK, *s3.overrides())
    record = run.folder.facts.record
    wait_for(
        lambda: "checkpoints/element-000000/step-000000010/complete.json" in s3.listing(record), "an upload"
    )
    assert run.ledger.run_state() == "running"
    s3.stop()
    try:
        wait_for(lambda: run.ledger.get(Note, "store"), "an upload to fail")
        assert "`reprise sync` repairs it" in trial.finish().stdout
        assert "results/model-0-0.pt" in shell.json("status", run.root)["unsynced"]
        assert "Could not connect" in shell.reprise("sync", run.root, code=1).stderr
    finally:
        s3.start()

    assert_same_training(run, clean, world_size=1)
    assert shell.json("sync", run.root)["unsynced"] == []
    listing = s3.listing(record)
    assert {name.split("/")[2] for name in listing if name.startswith("checkpoints/")} == {
        "step-000000050",
        "step-000000060",
    }
    assert listing["manifest.json"]["LastModified"] == max(each["LastModified"] for each in listing.values())
    for name, digest in json.loads(s3.read(f"{record}/manifest.json"))["digests"].items():
        assert digest_of(s3.read(f"{record}/{name}")) == digest


def test_resume_on_a_machine_that_never_had_the_folder(s3, shell, tmp_path):
    trial = Trial(shell)
    trial.crawl()
    two = [
        "job.scheduler.num_array_jobs=2",
        "job.scheduler.max_parallel=1",
        "+reducer._target_=trainer.Reducer",
    ]
    lost = trial.start(*ONE_RANK, *two, "runner.faults.crawl_in=[1]", *s3.overrides())
    record = lost.folder.facts.record
    lost.wait_for_step(CRAWLING, element=1)
    wait_for(
        lambda: "checkpoints/element-000001/step-000000010/complete.json" in s3.listing(record), "an upload"
    )
    for flow in lost.flows():
        flow.kill()
    control.cancel(lost.folder)
    trial.finish(code=1)
    shutil.rmtree(trial.project)
    there = shell.with_(cwd=tmp_path)

    seen = there.json("status", record, "--credentials", s3.credentials)
    assert [element["state"] for element in seen["elements"]] == ["succeeded", "running"]
    assert "keeps its config" in there.reprise("resume", record, "job.seed=1", code=2).stderr
    summary = there.json("resume", record, "--credentials", s3.credentials)

    run = Run(summary["run_dir"])
    assert (summary["parent"], run.root.parent) == (record, tmp_path / "runs")
    assert not run.folder.element_logs(0).exists()
    assert run.heartbeat(element=1).num_beats < 60
    assert_same_training(run, run, element=1, world_size=1)
    assert (run.folder.results / "reduced.txt").read_text() == "model-0-0.pt model-1-0.pt\n"
    assert compare(Record(run.folder), Record(run.folder)).covered.startswith(
        "the whole run: steps 0 to 59 of 2"
    )


def test_botocore_draws_nothing_from_the_trainings_generator(s3):
    Store(str(s3.credentials))
    before = random.getstate()
    botocore.credentials.random.uniform(1, 5)  # So does it space its tries to refresh credentials.

    assert random.getstate() == before


@pytest.mark.long
def test_twenty_launches_at_once_leave_twenty_entries_without_conditional_writes(project, s3, monkeypatch):
    write_project(project, "")
    overrides = s3.overrides()
    runs = [prepare(project, *overrides) for _ in range(20)]
    index = job_url(runs[0].folder.facts.record) + "/job_history.yaml"
    s3.write(index, yaml.safe_dump({0: {"timestamp": "from another tool"}}).encode())
    real_init, conditions = Store.__init__, []
    is_held, may_go_on = threading.Event(), threading.Event()

    def before_put(request, **_):
        conditions.extend(name for name in request.headers if name.lower().startswith("if-"))
        if request.url.endswith("/job_history.yaml") and not is_held.is_set():
            is_held.set()
            may_go_on.wait()

    def init_with_hook(store, credentials):
        real_init(store, credentials)
        store._client.meta.events.register("before-sign.s3.PutObject", before_put)

    monkeypatch.setattr(Store, "__init__", init_with_hook)
    # Force the worst order: the first launch's index, which lists only itself, lands after all the others.
    with ThreadPoolExecutor(20) as pool:
        slowest = pool.submit(begin_record, runs[0].folder)
        try:
            wait_for(is_held.is_set, "the first write of the index")
            list(pool.map(begin_record, [run.folder for run in runs[1:]]))
        finally:
            may_go_on.set()
        slowest.result()

    assert conditions == []
    history = yaml.safe_load(s3.read(index))
    assert list(history) == list(range(21))
    assert [entry.get("run_id") for entry in history.values()] == [None, *(run.root.name for run in runs)]
    assert {"timestamp", "reproduce_dir", "cmd", "args_cfg_path", "args_override"} <= history[20].keys()


def test_throttling_is_retried_without_drawing_from_the_global_generator(s3, tmp_path):
    requests = []

    class Throttling(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(503 if len(requests) < 3 or "never" in self.path else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Throttling) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "keys").write_text(
            json.dumps(s3.settings | {"endpoint_url": f"http://127.0.0.1:{server.server_port}"})
        )
        store, before = Store(str(tmp_path / "keys")), random.getstate()
        assert store.get_bytes("s3://bucket/soon") == b""
        with pytest.raises(StoreError, match="s3://bucket/never"):
            store.get_bytes("s3://bucket/never")
        server.shutdown()

    assert len(requests) == 3 + 4
    assert random.getstate() == before


@pytest.mark.parametrize(
    "name", ["config.yaml", "code.tar.gz", "results/score.txt", "run.json", "manifest.json"]
)
def test_a_damaged_record_is_refused_by_name_and_sync_mends_it(stored, s3, tmp_path, name):
    url = f"{stored.folder.facts.record}/{name}"
    s3.write(url, s3.read(url)[:-3] + b"x")
    with pytest.raises(BadInput, match=f"is damaged: {name} "):
        rerun(stored, s3, tmp_path)
    if name != "manifest.json":
        s3.delete(url)
        with pytest.raises(BadInput, match=f"is damaged: {name} is missing"):
            rerun(stored, s3, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["project"]

    publish(stored.folder)
    assert (rerun(stored, s3, tmp_path).code / "mine.py").exists()


@pytest.mark.parametrize(("name", "link"), [("../escaped", None), ("/escaped", None), ("out", "../../..")])
def test_an_archive_whose_paths_leave_its_folder_is_refused(stored, s3, tmp_path, name, link):
    member, packed = tarfile.TarInfo(name), io.BytesIO()
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(member)
    stored.folder.code_archive.write_bytes(packed.getvalue())
    facts = json.loads(stored.folder.facts_file.read_text())
    facts["digests"]["code.tar.gz"] = digest_of(packed.getvalue())
    stored.folder.facts_file.write_text(json.dumps(facts))
    shutil.rmtree(stored.folder.receipts)
    publish(Run(stored.root).folder)

    with pytest.raises(BadInput, match=f"code.tar.gz is refused: .*'{name}'"):
        rerun(stored, s3, tmp_path)
    assert not list((tmp_path / "runs").iterdir())


def test_the_users_own_objects_and_a_ready_made_archive(project, s3):
    write_project(project, "")
    write_files(project, {"codebase.zip": "zipped"})
    run = prepare(project, *s3.overrides())
    record, store = run.folder.facts.record, JobStore.of(run.folder, str(s3.credentials))
    store.put("s3://rundir/shared.txt", "for every run")
    store.put("s3://timestamps_rundir/own.py", project / "mine.py")
    begin_record(run.folder)

    assert s3.read(f"{job_url(record)}/shared.txt") == store.get("s3://rundir/shared.txt") == b"for every run"
    assert [store.exists(f"{record}/own.py"), store.exists("s3://rundir/own.py")] == [True, False]
    assert s3.read(f"{record}/codebase.zip") == b"zipped"


def test_without_credentials_it_warns_and_stays_local(project):
    write_project(project, "")
    run = prepare(project, "job.store.url=s3://bucket/prefix")

    assert run.folder.facts.record is None
    assert "no credentials" in run.ledger.get(Note, "local").text


def test_a_run_without_a_flow_makes_its_record_whole_over_a_stale_manifest(project, s3, tmp_path):
    write_project(
        project, "class Runner:\n def run(self): rt.context().store.put('s3://rundir/x', 'y'); report()"
    )
    run = prepare(project, *s3.overrides())
    run.ledger.add(Cancel(generation=0))
    publish(run.folder)
    record = run.folder.facts.record
    s3.delete(f"{record}/code.tar.gz")
    run.folder.code_archive.touch()  # As if its upload had failed at the launch.
    control.resume(run.folder)
    add_entry(Store(str(s3.credentials)), history_entry(run.ledger))
    carry_out(run)

    assert "manifest.json" not in s3.listing(record)
    assert latest_success(job_of(run.folder.config)) == record
    assert original_of(rerun(run, s3, tmp_path)).summary.state == "succeeded"
    assert s3.read(f"{job_url(record)}/x") == b"y"


def test_damage_at_rest_is_passed_over_by_resume_and_repaired_by_sync(project, s3, tmp_path):
    source = """
    class Runner:
        def run(self):
            state = rt.state(total=0)
            for step in rt.steps(6):
                state.total += step
            report(total=state.total)
    """
    run = train(project, source, *s3.overrides(), recovery={"checkpoint_every_steps": 3})
    publish(run.folder)
    record, name = run.folder.facts.record, "checkpoints/element-000000/step-000000006/rank-000000.pt"
    whole = s3.read(f"{record}/{name}")
    s3.write(f"{record}/{name}", whole[::-1], Metadata={"xxh3-128": digest_of(whole)})

    resumed = carry_out(
        Run(create_run(plan_continuation(Origin(record, [], str(s3.credentials), str(tmp_path)))).root)
    )
    assert (resumed.heartbeat().first_step, resumed.result("0-0.json")) == (3, {"total": 15})
    assert f"goes on from step 3. A checkpoint on S3 is damaged: {name} differs" in warnings_of(resumed)
    assert (publish(run.folder), publish(run.folder, UploadCheck.CONTENT)) == ([], [name])
    assert s3.read(f"{record}/{name}") == whole


@pytest.mark.parametrize("size", [10, 65 << 20], ids=["whole", "in parts"])
def test_the_store_refuses_what_is_damaged_on_the_way_and_gets_it_again(s3, tmp_path, size):
    store, url, damaged = Store(str(s3.credentials)), f"s3://records/{size}", []

    def damage_once(request, **_):
        if request.method == "PUT" and not damaged:
            damaged.append(request.headers["Content-MD5"])
            request.body = bytes(int(request.headers["Content-Length"]))

    store._client.meta.events.register("before-send.s3", damage_once)
    (tmp_path / "file").write_bytes(b"x" * size)

    store.put_content(url, content := Content(tmp_path / "file"))
    assert store.holds(url, content.digest)
    assert damaged


@pytest.mark.parametrize("size", [10, 20 << 20], ids=["whole", "in parts"])
def test_a_download_that_breaks_off_goes_on(s3, tmp_path, size):
    store, url, broken = Store(str(s3.credentials)), f"s3://records/broken-{size}", []
    digest = store.put_bytes(url, b"x" * size)

    def break_off(parsed, **_):
        def read(*_):
            raise ResponseStreamingError(error="the connection broke")

        if len(broken) < 2:
            broken.append(parsed)
            parsed["Body"].read = read

    store._client.meta.events.register("after-call.s3.GetObject", break_off)

    assert store.get_file(url, tmp_path / "file") == digest
    assert ((tmp_path / "file").read_bytes(), len(broken)) == (b"x" * size, 2)


def test_a_renewed_session_is_read_from_the_file(s3, tmp_path):
    good, file = json.loads(s3.credentials.read_text()), tmp_path / "credentials.json"
    file.write_text(json.dumps(good | {"aws_session_token": "expired"}))
    store = Store(str(file))
    with pytest.raises(StoreError):
        store.put_bytes("s3://records/renewed", b"x")
    file.write_text(json.dumps(good))

    assert store.holds("s3://records/renewed", store.put_bytes("s3://records/renewed", b"x"))


def test_a_file_that_is_being_written_is_not_uploaded(stored, s3):
    mirror, url = (
        Mirror(stored.folder, Store(str(s3.credentials))),
        f"{stored.folder.facts.record}/results/score.txt",
    )
    with open(stored.folder.results / "score.txt", "w") as file:
        print("the first half", end="", file=file, flush=True)
        mirror.send_element(0, quiet_s=0)
    mirror.send_element(0, quiet_s=3600)
    assert s3.read(url) == b"1"

    mirror.send_element(0, quiet_s=0)
    assert s3.read(url) == b"the first half"


def test_a_script_that_saves_on_its_signal_and_exits_is_not_finished_on_s3(project, s3):
    script = """
        import os, signal, sys, time
        if not os.path.exists("saved.ckpt"):
            signal.signal(signal.SIGUSR1, lambda *_: (open("saved.ckpt", "w").close(), sys.exit(0)))
            os.kill(os.getppid(), signal.SIGUSR2)
            while True:  # Python runs no handler for a signal that comes just before a sleep, until that ends.
                time.sleep(0.05)
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
    """
    config = f"script: {{file: train.py, signal: USR1, args: [{project}/go]}}"
    write_files(project, {"train.py": script, "config.yaml": config})
    run = prepare(project, *s3.overrides())

    def state_on_s3():
        return StoredRecord(run.folder.facts.record, str(s3.credentials)).summary().state

    with ThreadPoolExecutor() as pool:
        training = pool.submit(carry_out, run)
        try:
            run.wait_for_outcome()
            assert "work/element-000000/project/saved.ckpt" in s3.listing(run.folder.facts.record)
            assert state_on_s3() == "running"
        finally:
            (project / "go").touch()
        training.result()

    summary = summarize(run.ledger).as_json()
    assert state_on_s3() == "succeeded"
    assert summary["elements"][0]["survived"] == ["attempt 0 was interrupted: a signal"]
    assert (summary["time"]["lost_s"], summary["time"]["goodput"]) == (None, None)


def test_a_rerun_keeps_its_objects_to_itself(stored, s3, tmp_path):
    first, second = (
        JobStore.of(run, str(s3.credentials)) for run in (stored.folder, rerun(stored, s3, tmp_path))
    )
    first.put("s3://rundir/model", "the original's")
    assert second.get("s3://rundir/model") == b"the original's"
    second.put("s3://rundir/model", "the rerun's")

    assert [store.get("s3://rundir/model") for store in (first, second)] == [
        b"the original's",
        b"the rerun's",
    ]
