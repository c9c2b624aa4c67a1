"""The code that runs a plain script or module in the rank, as `python` would."""

import builtins
import os
import re
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from rank_runtime import signals
from rank_runtime.config.script import ESCAPED_MISSING, Script
from rank_runtime.errors import BadInput
from rank_runtime.hooks.files.writes import mark_if_it_resumes
from rank_runtime.hooks.objects import replaced
from rank_runtime.loop.interruption import Interruption
from rank_runtime.loop.rank import Rank
from rank_runtime.record.attempt import Attempt

_TORCHRUN_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
)
# A script's globals live as long as they would under `python`. Dropping a DDP right after
# destroy_process_group() can deadlock: its destructor holds the GIL and joins a gloo thread that needs it.
_kept_alive_until_exit: list[object] = []


def run_script(script: Script, attempt: Attempt, interruption: Interruption, *, resumes: bool) -> None:
    """Run the script as `__main__`. With `resumes`, its `resume_args` are added to its arguments."""
    arguments = [*script.arguments, *(script.resume_args if resumes else [])]
    arguments = ["???" if each == ESCAPED_MISSING else each for each in arguments]
    interruption.was_passed_to_user_code = bool(script.signal)

    def raising_signals() -> frozenset[signal.Signals]:
        is_in_our_loop = Rank.current and Rank.current.is_in_loop
        # Our loop handles signals itself, and a script that has set `script.signal` needs time to handle that one.
        return frozenset() if is_in_our_loop or script.signal else signals.TERMINATING

    if os.environ["RANK"] == "0":
        interruption.raise_on(raising_signals)
        if script.signal and not script.resume_if and attempt.number:
            mark_if_it_resumes(attempt)
    for name in filter(_TORCHRUN_VARIABLE.fullmatch, list(os.environ)) if script.plain else ():
        del os.environ[name]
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
    # `runpy.run_path` gives `__file__` and `sys.argv[0]` one value. Under `python` the first is absolute, which a
    # spawned child needs to find the script, and the second is as it was typed.
    path = os.path.abspath(script.file)
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(
        __file__=path, __loader__=loader, __cached__=None, __annotations__={}, __builtins__=builtins
    )
    with replaced(sys, dont_write_bytecode=True):  # Python keeps no compiled copy of a script.
        code = loader.get_code("__main__")
    assert code is not None
    exec(code, vars(main))
    return vars(main)
