"""Running a program that knows nothing of Reprise, as `python` would."""

import os
import runpy
import signal
import sys
from pathlib import Path

from rank_runtime import signals
from rank_runtime.errors import BadInput
from rank_runtime.record.schema import Script
from rank_runtime.training.interruption import Interrupted, Interruption
from rank_runtime.training.rank import Rank


def run_script(script: Script, interruption: Interruption, *, resumes: bool) -> None:
    arguments = [*script.args, *(script.resume_args if resumes else [])]
    interruption.is_left_to_the_code = bool(script.signal)

    def signals_that_unwind() -> frozenset[signal.Signals]:
        is_in_our_loop = Rank.current and Rank.current.loop and Rank.current.loop.is_running
        # With a signal of its own, the script is given the time to answer that.
        return frozenset() if is_in_our_loop or script.signal else signals.ENDING

    if os.environ["RANK"] == "0":
        interruption.unwind_on(signals_that_unwind)
        if interruption.signal:
            raise Interrupted
    try:
        _run_as_main(script, arguments)
    finally:
        interruption.unwind_on(tuple)


def _run_as_main(script: Script, arguments: list[str]) -> None:
    if script.module:
        sys.argv = [script.module, *arguments]
        runpy.run_module(script.module, run_name="__main__", alter_sys=True)
        return
    assert script.file is not None
    if not os.path.isfile(script.file):
        raise BadInput(
            f"script.file={script.file} is not in the snapshot. If git ignores it, see job.code.include."
        )
    sys.argv = [script.file, *arguments]
    sys.path.insert(0, str(Path(script.file).resolve().parent))
    runpy.run_path(script.file, run_name="__main__")
