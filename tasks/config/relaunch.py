"""Reading a past run's command line again, against another copy of its project or with more overrides."""

from collections.abc import Sequence
from pathlib import Path

from prefect_reprise.tasks.config.request import Request
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder


def request_of(run: RunFolder, project: Path, more_overrides: Sequence[str] = ()) -> Request | None:
    """Return the request that made the run, or None if that was not `reprise run` or the `train` flow."""
    launch = read_yaml(run.launch_info_file)
    if (others := launch.get("args_other", {})) is None:
        return None
    return Request(
        launch["args_cfg_path"], [*launch["args_override"], *more_overrides], str(project), **others
    )
