"""What a config that was written for a Hydra app may use of Hydra itself, when `reprise run` reads it."""

import re
from pathlib import Path

from prefect_reprise.tasks.config.references import escape_interpolations
from rank_runtime.config.elements import Config
from rank_runtime.config.trees import map_strings
from rank_runtime.errors import BadInput

LAUNCHER_ADVICE = (
    "Hydra's launcher is not used by `reprise run`. Set job.scheduler.* instead, "
    "or keep those keys and run your app with `python app.py -m hydra/launcher=reprise`."
)


def with_hydra_values(config: Config, project: Path) -> Config:
    """Replace each `${hydra:KEY}` by what stands for it in a run, or raise BadInput."""
    values = {
        "runtime.cwd": escape_interpolations(str(project)),
        "runtime.output_dir": "${job.metadata.results_dir}",
        "run.dir": "${job.metadata.results_dir}",
        "job.name": "${job.run_name}",
        "job.num": "${job.metadata.array_job_num}",
    }

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise BadInput(f"{match[0]}: of Hydra's own values, `reprise run` has only {', '.join(values)}.")
        return values[match[1]]

    replaced: Config = map_strings(
        lambda text: re.sub(r"(?<!\\)\$\{hydra:\s*([\w.]+)\s*\}", value_of, text), config
    )
    return replaced
