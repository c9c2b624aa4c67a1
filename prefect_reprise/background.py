"""The process in which the command line runs a flow: `python -m prefect_reprise.background RUN_FOLDER`.

It is apart from the terminal, so that leaving the terminal costs the run nothing.
"""

import re
import sys
from pathlib import Path

from prefect_reprise.flows.train import train
from prefect_reprise.services.connection import connected
from rank_runtime.errors import RepriseError
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import add_note


def main(run: RunFolder) -> None:
    launch = read_yaml(run.launch_info_file)
    name = re.sub("[{}]", "", f"{run.facts.job_path} {run.facts.run_id}")  # Prefect takes it for a template.
    with connected() as connection:
        if connection.notice:
            add_note(run, "server", connection.notice, is_warning=False)
        if run.facts.rerun:
            from prefect_reprise.flows.reproduce import reproduce

            named = reproduce.with_options(flow_run_name=name)
            named(run=run.facts.rerun.original, run_folder=str(run.root), return_state=True)
            return
        train.with_options(flow_run_name=name)(
            config=launch["args_cfg_path"],
            overrides=launch["args_override"],
            project_dir=str(Path(run.facts.live_root, run.facts.start_folder)),
            run_folder=str(run.root),
            return_state=True,
        )


if __name__ == "__main__":
    try:
        main(RunFolder(Path(sys.argv[1])))
    except RepriseError as error:
        add_note(RunFolder(Path(sys.argv[1])), "flow", f"The flow could not start. {error}")
        sys.exit(str(error))
