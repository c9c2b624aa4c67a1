import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from prefect_reprise.tasks.config import references
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.runs.launch import plan_run
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput
from rank_runtime.record.files import from_yaml, to_yaml
from tests.support.without_prefect import write_files

CONFIG = """\
job:
  project: vision
  scheduler:
    slurm:
      time: 12:00:00
      partition: 100
      mem_gb: 80G
runner:
  _target_: mine.Runner
  lr: 3e-4
  note: naïve
"""


@pytest.fixture
def resolved(project):
    def resolve(*overrides, text=CONFIG):
        (project / "mine.py").touch()
        (project / "train.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return plan_run(Request("train.yaml", overrides, str(project))).configs.first

    return resolve


def test_values_mean_what_was_typed(resolved, project):
    config = resolved("job.device_type=CPU")

    slurm = config["job"]["scheduler"]["slurm"]
    assert (slurm["time"], slurm["partition"], slurm["mem_gb"]) == (720, "100", 80)
    assert (config["job"]["run_name"], config["job"]["device_type"]) == ("train", "cpu")
    assert config["job"]["run_dir"] == str(project / "runs")
    assert config["runner"]["lr"] == 0.0003


@pytest.mark.parametrize(
    ("time", "minutes"), [("90", 90), ("1:30", 2), ("2-12", 3600), ("1-0:30", 1470), ("010", 10)]
)
def test_slurm_times(resolved, time, minutes):
    assert resolved(text=CONFIG.replace("12:00:00", time))["job"]["scheduler"]["slurm"]["time"] == minutes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
def test_files_as_editors_save_them(resolved, encoding):
    assert resolved(text=CONFIG.replace("\n", "\r\n").encode(encoding)) == resolved()


@pytest.mark.parametrize(
    "text", ["epoch=9-step=5.ckpt", "a,b", "two words", "x # y", "it's", 'say "hi"', "range(3)", "é"]
)
def test_what_hydra_would_reject_or_sweep_is_text(resolved, text):
    assert resolved(f"runner.note={text}")["runner"]["note"] == text


def test_groups_variables_and_override_prefixes(resolved, project, monkeypatch):
    monkeypatch.setenv("DATA_DIR", "/data")
    write_files(
        project, {"job/small.yaml": "seed: 1", "job/large.yaml": "seed: 2\nscheduler: {num_nodes: 4}"}
    )
    text = """
defaults: [{job: small}, _self_]
width: 8
runner:
  _target_: mine.Runner
  sizes: ["${width}", 1]
  data: ${DATA_DIR}/x
  group: ${job.group}
  gone: 1
"""
    config = resolved(
        "job=large", "width=16", "runner.sizes.1=2", "+runner.new={a:[1]}", "~runner.gone", text=text
    )

    assert config.keys() == {"job", "runner"}
    assert (config["job"]["seed"], config["job"]["scheduler"]["num_nodes"]) == (2, 4)
    del config["runner"]["_target_"]
    assert config["runner"] == {"sizes": [16, 2], "data": "/data/x", "group": "default", "new": {"a": [1]}}


def test_only_metadata_and_secrets_stay_references(resolved, monkeypatch):
    for name, value in {
        "HF_TOKEN": "hf_abcdefgh",
        "NUM_TOKENS": "100000000",
        "DB": "pg://me:hunter2@db/x",
    }.items():
        monkeypatch.setenv(name, value)
    values = {
        "out": "${job.metadata.results_dir}/a",
        "token": "Bearer ${oc.env:HF_TOKEN}",
        "expanded": "hf_abcdefgh",
        "db": "${oc.env:DB}",
        "count": "${oc.env:NUM_TOKENS}",
        "year": "${now:%Y}",
        "job": "${job}",
    }
    runner = resolved(text=to_yaml({"runner": {"_target_": "mine.Runner", **values}}))["runner"]

    assert [runner[key] for key in ("out", "token", "db")] == [values[key] for key in ("out", "token", "db")]
    assert (runner["expanded"], runner["count"]) == ("${oc.env:HF_TOKEN}", "100000000")
    assert runner["year"].isdigit()
    assert runner["job"]["metadata"]["array_job_num"] == "${job.metadata.array_job_num}"


@settings(derandomize=True, deadline=None)
@given(st.text("\\${}a1e. :'", max_size=10))
def test_resolved_text_is_never_resolved_again(text):
    stored = from_yaml(to_yaml({"value": references.to_stored_text(text)}).encode())

    assert OmegaConf.create(stored).value == text
    job = {"run_name": "x", "env": {}, "tags": [stored["value"]]}
    assert job_of({"job": job}).tags == [text]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (
            "job.scheduler.num_node=2",
            "job.scheduler.num_node is not a known key. Did you mean job.scheduler.num_nodes?",
        ),
        ("job.partition=a", "Did you mean job.scheduler.slurm.partition?"),
        ("job.scheduler.reducer.slurm.tme=5", "job.scheduler.reducer.slurm.tme is not a known key"),
        ("runner.lrr=1", "the config has no runner.lrr. Did you mean runner.lr?"),
        ("+runer.x=1", "runer is not a known key. Did you mean runner?"),
        ("runner.lr=???", "runner.lr is ???"),
        ("runner.lr=${nowhere}", "runner.lr: Interpolation key 'nowhere' not found"),
        ("runner.lr.x=1", "runner.lr is 0.0003, which has no keys"),
        ("seed", "'seed' is no override"),
        ("job.seed=-1", "job.seed=-1: Input should be greater than or equal to 0"),
        ("job.scheduler.mode=cluster", "'local', 'slurm' or 'auto'"),
        ("job.scheduler.slurm.time=soon", "Give minutes (90)"),
        ("job.group=1.10", "Put it in quotes"),
        ("job.run_name=../x", "hold no '/'"),
        ("job.scheduler.slurm.account=a\n#SBATCH -x", "one line"),
        ("job.scheduler.slurm.additional_parameters.nodes=2", "set job.scheduler.num_nodes"),
        ("job.scheduler.mode=slurm", "Slurm does not answer"),
        ("job.store.url=bucket/x", "s3://bucket/prefix"),
        ("job.store.credentials=none.json", "No such file"),
        ("job.inputs=[data]", "data does not exist"),
        ("job.env.API_KEY=abc", "job.env.API_KEY holds a secret"),
        ("runner.note=https://me:pw@host/x", "runner.note holds a secret"),
        ("runner.note=https://host/x?a=1&X-Amz-Signature=0123456789", "runner.note holds a secret"),
        ("job={device_type:cuda,scheduler:{mode:slurm,slurm:{gpus_per_node:0}}}", "needs a GPU"),
        ("job.run_dir=${job.metadata.log_dir}", "only job.env can use them"),
        ("job.run_dir=/tmp/tmpab12cd34prefect/x/runs", "the Prefect worker deletes"),
        ("runner._target_=mien.Runner", "there is no module mien. Did you mean mine?"),
        ("~runner._target_", "runner has no _target_"),
        ("~runner", "no runner"),
    ],
)
def test_bad_overrides(resolved, override, words):
    with pytest.raises(BadInput) as error:
        resolved(override)
    assert words in str(error.value)


def test_cuda_without_a_gpu(resolved, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(BadInput, match="this machine has none"):
        resolved("job.device_type=cuda")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CONFIG.replace("  lr", "\tlr"), "line 10: YAML allows no tab"),
        (CONFIG.replace("  lr", "\u00a0\u00a0lr"), "line 10: U+00A0 stands where"),
        (CONFIG.replace("lr: ", "lr:\u00a0"), "line 10: U+00A0 stands where"),
        (f"```yaml\n{CONFIG}```", "\n  ```yaml"),
        (CONFIG.replace("vision", ""), "job.project is empty"),
        (CONFIG + "  lr: 1\n", "line 12: lr is given twice"),
        (CONFIG.encode("cp1252"), "line 11: the text is not UTF-8"),
        ("defaults: [missing]", "Could not load 'missing'"),
        ("just words", "holds no keys"),
        ("- 1\n", "train.yaml"),
        ("", "no runner"),
        ("a: " + "[" * 70 + "]" * 70, "nests deeper than 64"),
        ("a: &a [*a]", "expands to more than"),
        (BOMB, "expands to more than"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_files(resolved, text, words):
    with pytest.raises(BadInput) as error:
        resolved(text=text)
    assert words in str(error.value)


def test_a_missing_file_names_its_neighbour(resolved, project):
    resolved()
    with pytest.raises(BadInput, match=r"no config file .*trian.yaml. Did you mean .*train.yaml"):
        plan_run(Request("trian.yaml", [], str(project)))
