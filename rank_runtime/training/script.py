"""The code that runs a plain script or module in the rank, as `python` would."""

import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any

from rank_runtime import signals
from rank_runtime.config.schema import Script
from rank_runtime.errors import BadInput
from rank_runtime.training.interruption import Interruption
from rank_runtime.training.rank import Rank

# A script's globals live as long as they would under `python`. Dropping a DDP right after
# destroy_process_group() can deadlock: its destructor holds the GIL and joins a gloo thread that needs it.
_kept_alive_until_exit: list[object] = []


def run_script(script: Script, interruption: Interruption, *, resumes: bool) -> None:
    """Run the script as `__main__`. With `resumes`, its `resume_args` are added to its arguments."""
    arguments = [*script.args, *(script.resume_args if resumes else [])]
    interruption.was_passed_to_user_code = bool(script.signal)

    def raising_signals() -> frozenset[signal.Signals]:
        is_in_our_loop = Rank.current and Rank.current.is_in_loop
        # Our loop handles signals itself, and a script that has set `script.signal` needs time to handle that one.
        return frozenset() if is_in_our_loop or script.signal else signals.TERMINATING

    if os.environ["RANK"] == "0":
        interruption.raise_on(raising_signals)
    try:
        _kept_alive_until_exit.append(_run_as_main(script, arguments))
    except SystemExit as request:
        _kept_alive_until_exit.append(request)  # Its traceback holds the globals.
        raise
    finally:
        interruption.stop_raising()


def _run_as_main(script: Script, arguments: list[str]) -> dict[str, Any]:
    if script.module:
        sys.argv = [script.module, *arguments]
        return runpy.run_module(script.module, run_name="__main__", alter_sys=True)
    assert script.file is not None
    if not os.path.isfile(script.file):
        raise BadInput(
            f"script.file={script.file} is not in the snapshot. If git ignores it, see job.code.include."
        )
    sys.argv = [script.file, *arguments]
    sys.path.insert(0, str(Path(script.file).resolve().parent))
    return runpy.run_path(script.file, run_name="__main__")
