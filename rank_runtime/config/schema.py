"""The schema of a config's `job` section. The manual explains each key."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rank_runtime.config.elements import Stage
from rank_runtime.config.limits import Limit
from rank_runtime.config.trees import map_strings, merged
from rank_runtime.slurm.units import parse_gigabytes, parse_minutes

MAX_ELEMENTS = 100_000

# Stored configs contain these two, so they cannot change.
EXPERIMENT_RUNNER = "rank_runtime.training.experiment.ExperimentRunner"
"""The `_target_` of the built-in runner, which builds the class `runner.entry` from the dict `runner.config`."""
ELEMENT_NUMBER_PATH = ("runner", "config", "task_id")
"""The key in which that runner's config numbers its element. It differs between elements without being swept."""


def _as_string(value: Any) -> Any:
    """Accept an integer as a string. A float or a boolean has lost its spelling: YAML reads 1.10 as 1.1."""
    if isinstance(value, bool | float):
        raise ValueError("YAML did not read this as text. Put it in quotes")
    return str(value) if isinstance(value, int) else value


def _scalar_as_string(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | dict) else [value]


def _as_comma_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else _as_string(value)


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("It must be one line, without control characters")
    return text


def _path_part(text: str) -> str:
    if "/" in text or text.strip() in ("", ".", "..") or len(text.encode()) > 200:
        raise ValueError("It names a folder, so it must be 1 to 200 bytes long and hold no '/'")
    return text


def _s3_url(text: str) -> str:
    if not re.fullmatch(r"s3://[\w.-]+(/.*)?", text):
        raise ValueError("It must look like s3://bucket/prefix")
    return text.rstrip("/")


String = Annotated[str, BeforeValidator(_as_string)]
Line = Annotated[String, AfterValidator(_one_line)]
CommaList = Annotated[str, BeforeValidator(_as_comma_list), AfterValidator(_one_line)]
PathPart = Annotated[Line, AfterValidator(_path_part)]
StringList = Annotated[list[String], BeforeValidator(as_list)]
Variable = Annotated[str, BeforeValidator(_scalar_as_string)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
OptionName = Annotated[str, Field(pattern=r"^(--)?[a-z][a-z0-9_-]+$")]
OptionValue = bool | int | float | Annotated[str, AfterValidator(_one_line)] | None
AnyCase = BeforeValidator(lower)


class Section(BaseModel):
    """The base of all config sections: it is immutable, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, data: Any) -> Any:
        return {} if data is None else data


class Slurm(Section):
    """`job.scheduler.slurm`: what to ask Slurm for."""

    partition: CommaList | None = None
    time: Annotated[NonNegativeInt, BeforeValidator(parse_minutes)] | None = None
    timeout_hr: PositiveFloat | None = None
    mem_gb: Annotated[float, BeforeValidator(parse_gigabytes), Field(ge=0)] | None = None
    cpus_per_task: PositiveInt | None = None
    gpus_per_node: NonNegativeInt | None = None
    signal_lead_s: Annotated[int, Field(ge=1, le=65535)] = 120
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    exclude: CommaList | None = None
    srun_args: StringList = []
    setup: StringList = []
    additional_parameters: Annotated[dict[OptionName, OptionValue], BeforeValidator(lambda v: v or {})] = {}

    @property
    def minutes(self) -> int | None:
        """The time limit that was asked for; 0 stands for no limit, as in Slurm."""
        if self.time is None and self.timeout_hr:
            return parse_minutes(self.timeout_hr * 60)
        return self.time

    @property
    def options(self) -> dict[str, Any]:
        """`additional_parameters`, under the names that `sbatch` knows."""
        return {
            key.removeprefix("--").replace("_", "-"): value
            for key, value in self.additional_parameters.items()
        }

    @property
    def asks_for_gpus(self) -> bool:
        options = {name: value for name, value in self.options.items() if value}
        in_options = any(name.startswith("gpus") for name in options) or "gpu" in str(options.get("gres", ""))
        return bool(self.gpus_per_node) or in_options


class Container(Section):
    """`job.scheduler.container`: the image in which the ranks run."""

    image: Line
    runtime: Annotated[Literal["apptainer", "pyxis"], AnyCase] = "apptainer"
    mounts: Annotated[list[Line], BeforeValidator(as_list)] = []


class Shape(Section):
    """`job.scheduler`: where the elements run, and on how many nodes and ranks."""

    mode: Annotated[Literal["local", "slurm", "auto"], AnyCase] = "local"
    launcher: Annotated[Literal["dask", "sbatch", "bash"], AnyCase] = "dask"
    num_nodes: PositiveInt = 1
    ranks_per_node: PositiveInt = 1
    num_array_jobs: Annotated[int, Field(ge=1, le=MAX_ELEMENTS)] = 1
    max_parallel: PositiveInt | None = None
    elements_per_job: Annotated[int, Field(ge=1, le=64)] = 1
    distributed_init_method: Annotated[Literal["tcp", "file"], AnyCase] = "tcp"
    rank_prefix: StringList = []
    environment: Line | None = None
    container: Container | None = None
    mpi: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    warm: bool = True
    preload: StringList = []
    slurm: Slurm = Slurm()
    reducer: dict[str, Any] = {}
    evaluator: dict[str, Any] = {}

    @model_validator(mode="after")
    def _packs_one_node(self) -> Self:
        if self.elements_per_job > 1 and (self.num_nodes > 1 or self.mpi):
            raise ValueError("elements_per_job is for elements that fit one node, and need no `mpi`")
        return self

    @property
    def num_seats(self) -> int:
        """How many elements a job trains side by side."""
        return min(self.elements_per_job, self.max_parallel or self.elements_per_job)

    @property
    def max_jobs(self) -> int | None:
        return self.max_parallel and self.max_parallel // self.num_seats

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.ranks_per_node

    @property
    def launcher_in_effect(self) -> str:
        """The name of the launcher that is used. Outside Slurm it is `local`, whatever `launcher` says."""
        return self.launcher if self.mode == "slurm" else "local"

    def for_reducer(self) -> Self:
        """Return the reducer's settings: these with the `reducer` overrides applied, on one node."""
        one_node = {"num_nodes": 1, "elements_per_job": 1, "reducer": {}, "evaluator": {}}
        return self.model_validate(merged(self.model_dump(), self.reducer) | one_node)

    def for_evaluator(self) -> Self:
        """Return the evaluator's: these for one rank, with the `evaluator` overrides applied."""
        one_rank = {
            "num_nodes": 1,
            "ranks_per_node": 1,
            "elements_per_job": 1,
            "reducer": {},
            "evaluator": {},
        }
        gpus = {"slurm": {"gpus_per_node": 0 if self.slurm.gpus_per_node == 0 else None}}
        own = merged(
            self.model_dump() | one_rank | {"max_parallel": 1 if self.mode == "local" else None}, gpus
        )
        fixed = {"mode": self.mode, "launcher": "bash" if self.launcher == "bash" else "sbatch"}
        return self.model_validate(merged(own, self.evaluator) | fixed)


class Recovery(Section):
    """`job.recovery`: when to checkpoint, and what to do after a crash, a hang or a NaN."""

    max_restarts: NonNegativeInt = 2
    hang_timeout_s: PositiveFloat | None = 1800
    checkpoint_every_steps: PositiveInt | None = None
    checkpoint_every_s: PositiveFloat | None = 900
    keep: PositiveInt = 2
    on_nan: Annotated[Literal["warn", "stop"], AnyCase] = "warn"
    on_inexact: Annotated[Literal["stop", "continue"], AnyCase] = "stop"
    check_inputs: bool = True


class GitSource(Section):
    """`job.code.git`: a repository to snapshot in place of the user's work tree."""

    url: Line
    ref: Line = "HEAD"


class Code(Section):
    """`job.code`: which files go into the snapshot."""

    root: Line | None = None
    include: StringList = []
    exclude: StringList = []
    git: GitSource | None = None
    live: bool = False


class StoreSection(Section):
    """`job.store`: where on S3 the run's record goes."""

    url: Annotated[Line, AfterValidator(_s3_url)] | None = None
    credentials: Line | None = None


class Verify(Section):
    """`job.verify`: what a rerun compares with its original."""

    ignore: StringList = []
    every_steps: PositiveInt = 100
    shared_paths: StringList = []


def _checked_limit(value: Any) -> Any:
    if value is not None:
        Limit.parse(value)
    return value


class Regression(Section):
    """`job.regression`: how far a run's results may be from those of its job's baseline."""

    limits: Annotated[
        dict[Line, Annotated[str | float | None, BeforeValidator(_checked_limit)]],
        BeforeValidator(lambda value: {} if value is None else value),
    ] = {}

    @property
    def parsed_limits(self) -> dict[str, Limit]:
        """The limits by name, without those that a later layer has set to null."""
        return {name: Limit.parse(text) for name, text in self.limits.items() if text is not None}


class Wandb(Section):
    """`job.wandb`: the settings of the Weights & Biases run."""

    entity: Line | None = None
    project: Line | None = None
    mode: Annotated[Literal["online", "offline", "disabled"], AnyCase] | None = None
    job_type: Line | None = None
    name: Line | None = None
    notes: String | None = None
    base_url: Line | None = None
    timeout_s: PositiveFloat = 180


def _switch_as_section(value: Any) -> Any:
    """Read `true` as a section with its defaults, and `false` as no section."""
    return ({} if value else None) if isinstance(value, bool) else value


class TelemetrySection(Section):
    """`job.telemetry`: whether timings are recorded, and where they go."""

    enabled: bool = False
    backends: StringList = ["logger"]


class Job(Section):
    """`job`: all of Reprise's own settings."""

    project: PathPart = "demo"
    group: PathPart = "default"
    run_name: PathPart
    run_dir: Line = "runs"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    deterministic: bool = False
    fill_uninitialized_memory: bool = False
    device_type: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    call: Line = "run"
    tags: StringList = []
    env: dict[VariableName, Variable] = {}
    inputs: StringList = []
    metrics: Annotated[
        dict[Line, Annotated[Literal["min", "max", "timing"] | None, AnyCase]],
        BeforeValidator(lambda value: {} if value is None else value),
    ] = {}
    verify: Verify = Verify()
    regression: Regression = Regression()
    graph_parallel_group_size: PositiveInt | None = None
    graph_parallel_mode: Annotated[Literal["allgather", "all_to_all"], AnyCase] = "allgather"
    graph_parallel_partition: Annotated[Literal["index_split", "spatial"], AnyCase] = "index_split"
    recursive_instantiate_runner: bool = True
    on_process_group: dict[str, Any] | None = None
    timestamp_id: PathPart | None = None
    runner_state_path: Line | None = None
    logger: dict[str, Any] | None = None
    debug: bool = False
    echo: bool = False
    scheduler: Shape = Shape()
    recovery: Recovery = Recovery()
    code: Code = Code()
    store: StoreSection = StoreSection()
    wandb: Annotated[Wandb | None, BeforeValidator(_switch_as_section)] = None
    telemetry: TelemetrySection = TelemetrySection()

    @property
    def path(self) -> str:
        """The name that all runs of this job share. It is also their prefix on S3."""
        return f"{self.project}/{self.group}/{self.run_name}"

    @property
    def graph_parallel(self) -> dict[str, Any]:
        """The three `graph_parallel_*` keys, as the section that fairchem's code reads from `job_config`."""
        size = self.graph_parallel_group_size or 1
        return {
            "group_size": size,
            "mode": self.graph_parallel_mode,
            "partition": self.graph_parallel_partition,
        }

    def device_for(self, stage: Stage) -> str:
        """Return the stage's device type. A reducer that asks for no GPUs runs on the CPU."""
        has_no_gpus = stage is not Stage.ARRAY and self.shape(stage).slurm.gpus_per_node == 0
        return "cpu" if has_no_gpus else self.device_type

    def shape(self, stage: Stage) -> Shape:
        """Return the settings of the stage's jobs."""
        if stage is Stage.ARRAY:
            return self.scheduler
        reducer = self.scheduler.for_reducer()
        if stage is Stage.REDUCER:
            return reducer
        place = reducer.slurm.model_dump(
            include={"partition", "account", "qos", "time", "timeout_hr", "setup"}
        )
        named = {
            key: each
            for key, each in reducer.slurm.options.items()
            if key in ("account", "qos", "reservation")
        }
        return Shape(
            mode=reducer.mode,
            slurm=Slurm(**place, additional_parameters=named, cpus_per_task=1, gpus_per_node=0),
        )


def job_of(config: dict[str, Any]) -> Job:
    """Parse the `job` section of a stored config. `env` keeps its references, which a rank resolves."""
    fields = {key: value for key, value in config["job"].items() if key != "metadata"}
    return Job.model_validate(map_strings(unescape_interpolations, fields) | {"env": fields["env"]})


def unescape_interpolations(text: str) -> str:
    """Turn each escaped `${` into a plain one, as OmegaConf does, only much faster."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)
