"""The `job` and `script` sections of a config."""

import re
import shlex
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

from rank_runtime.slurm.units import parse_gigabytes, parse_minutes

MAX_ELEMENTS = 100_000


def _as_text(value: Any) -> Any:
    if isinstance(value, bool | float):
        raise ValueError("YAML did not read this as text. Put it in quotes")
    return str(value) if isinstance(value, int) else value


def _as_variable(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | dict) else [value]


def _as_comma_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else _as_text(value)


def _lower(value: Any) -> Any:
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


Text = Annotated[str, BeforeValidator(_as_text)]
Line = Annotated[Text, AfterValidator(_one_line)]
CommaList = Annotated[str, BeforeValidator(_as_comma_list), AfterValidator(_one_line)]
PathPart = Annotated[Line, AfterValidator(_path_part)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
Variable = Annotated[str, BeforeValidator(_as_variable)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
OptionName = Annotated[str, Field(pattern=r"^(--)?[a-z][a-z0-9_-]+$")]
OptionValue = bool | int | float | Annotated[str, AfterValidator(_one_line)] | None
AnyCase = BeforeValidator(_lower)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, data: Any) -> Any:
        return {} if data is None else data


class Slurm(Section):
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
    srun_args: Texts = []
    setup: Texts = []
    additional_parameters: Annotated[dict[OptionName, OptionValue], BeforeValidator(lambda v: v or {})] = {}

    @property
    def minutes(self) -> int | None:
        """The time limit that was asked for; 0 stands for no limit, as in Slurm."""
        if self.time is None and self.timeout_hr:
            return parse_minutes(self.timeout_hr * 60)
        return self.time


class Scheduler(Section):
    mode: Annotated[Literal["local", "slurm", "auto"], AnyCase] = "local"
    launcher: Annotated[Literal["dask", "sbatch", "bash"], AnyCase] = "dask"
    num_nodes: PositiveInt = 1
    ranks_per_node: PositiveInt = 1
    num_array_jobs: Annotated[int, Field(ge=1, le=MAX_ELEMENTS)] = 1
    max_parallel: PositiveInt | None = None
    distributed_init_method: Annotated[Literal["tcp", "file"], AnyCase] = "tcp"
    rank_prefix: Texts = []
    environment: Line | None = None
    mpi: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    warm: bool = True
    preload: Texts = []
    slurm: Slurm = Slurm()
    reducer: dict[str, Any] = {}

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.ranks_per_node

    @property
    def launcher_in_effect(self) -> str:
        return self.launcher if self.mode == "slurm" else "local"

    def for_reducer(self) -> Self:
        one_node = {"num_nodes": 1, "reducer": {}}
        return self.model_validate(merged(self.model_dump(), self.reducer) | one_node)


class Recovery(Section):
    max_restarts: NonNegativeInt = 2
    hang_timeout_s: PositiveFloat | None = 1800
    checkpoint_every_steps: PositiveInt | None = None
    checkpoint_every_s: PositiveFloat | None = 900
    keep: PositiveInt = 2
    on_nan: Annotated[Literal["warn", "stop"], AnyCase] = "warn"


class GitSource(Section):
    url: Line
    ref: Line = "HEAD"


class Code(Section):
    root: Line | None = None
    include: Texts = []
    exclude: Texts = []
    git: GitSource | None = None
    live: bool = False


class Store(Section):
    url: Annotated[Line, AfterValidator(_s3_url)] | None = None
    credentials: Line | None = None


class Verify(Section):
    ignore: Texts = []
    every_steps: PositiveInt = 100
    shared_paths: Texts = []


class Wandb(Section):
    entity: Line | None = None
    project: Line | None = None
    mode: Annotated[Literal["online", "offline", "disabled"], AnyCase] | None = None
    job_type: Line | None = None
    name: Line | None = None
    notes: Text | None = None
    base_url: Line | None = None
    timeout_s: PositiveFloat = 20


def _as_section(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Telemetry(Section):
    enabled: bool = False
    backends: Texts = ["logger"]


def _as_arguments(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else _as_list(value)


def _signal_name(value: Any) -> Any:
    return value.strip().upper().removeprefix("SIG") if isinstance(value, str) else value


Arguments = Annotated[list[Variable], BeforeValidator(_as_arguments)]


class Script(Section):
    file: Line | None = None
    module: Line | None = None
    args: Arguments = []
    resume_if: Line | None = None
    resume_args: Arguments = []
    signal: Annotated[Literal["USR1", "USR2", "TERM", "INT"], BeforeValidator(_signal_name)] | None = None

    @model_validator(mode="after")
    def _names_one_program(self) -> Self:
        if (self.file is None) == (self.module is None):
            raise ValueError("Give either `file` or `module`")
        if self.resume_args and not self.resume_if:
            raise ValueError("resume_args are added when resume_if exists, so give that too")
        return self


class Job(Section):
    project: PathPart = "demo"
    group: PathPart = "default"
    run_name: PathPart
    run_dir: Line = "runs"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    deterministic: bool = False
    fill_uninitialized_memory: bool = False
    device_type: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    call: Line = "run"
    tags: Texts = []
    env: dict[VariableName, Variable] = {}
    inputs: Texts = []
    verify: Verify = Verify()
    graph_parallel_group_size: PositiveInt | None = None
    on_process_group: dict[str, Any] | None = None
    timestamp_id: PathPart | None = None
    runner_state_path: Line | None = None
    logger: dict[str, Any] | None = None
    debug: bool = False
    echo: bool = False
    scheduler: Scheduler = Scheduler()
    recovery: Recovery = Recovery()
    code: Code = Code()
    store: Store = Store()
    wandb: Annotated[Wandb | None, BeforeValidator(_as_section)] = None
    telemetry: Telemetry = Telemetry()

    @property
    def path(self) -> str:
        return f"{self.project}/{self.group}/{self.run_name}"

    def device_for(self, *, for_reducer: bool) -> str:
        """A reducer that asks for no GPU runs on the CPU."""
        has_no_gpus = for_reducer and self.scheduler.for_reducer().slurm.gpus_per_node == 0
        return "cpu" if has_no_gpus else self.device_type

    def shape(self, *, for_reducer: bool) -> Scheduler:
        return self.scheduler.for_reducer() if for_reducer else self.scheduler


def merged(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """`upper` laid over `lower`: mappings are merged, and everything else is replaced whole."""
    result = dict(lower)
    for key, value in upper.items():
        both_are_mappings = isinstance(value, dict) and isinstance(lower.get(key), dict)
        result[key] = merged(lower[key], value) if both_are_mappings else value
    return result
