"""The report of an exception that ended a rank, in terms of the user's code."""

import os
import posix
import re
import subprocess
import time
import traceback
from pathlib import Path

from rank_runtime.errors import BadInput
from rank_runtime.record.attempt import RankExit
from rank_runtime.record.entries import Ending
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import redact

_LOST_PEER_MESSAGES = re.compile(
    r"Connection (closed|reset) by|Broken pipe|remote process exited|ncclRemoteError|Socket Timeout"
    r"|Failed to recv|gloo/transport|NCCL communicator was aborted"
)
_HOOK_FILES = re.compile(r"/rank_runtime/(hooks|fence)/")
_FRAMEWORK_FILES = re.compile(r"/(rank_runtime|hydra|importlib)/|<frozen |/runpy\.py$|/contextlib\.py$")


class NotFinite(BaseException):
    """Raised when training has gone to NaN and `job.recovery.on_nan` is stop.

    It is not an Exception, so that the user's `except Exception` lets it through.
    """


class Inexact(BaseException):
    """Raised when a resume is found to be inexact and `job.recovery.on_inexact` is stop. It is no Exception either."""


def rank_exit_for(error: BaseException, run: RunFolder) -> RankExit:
    """Return the record that tells the supervisor about `error`."""
    now = time.time()
    # Hydra and many scripts print an exception and then exit with 1, which alone would say nothing.
    if (
        isinstance(error, SystemExit)
        and isinstance(error.code, int)
        and isinstance(error.__context__, Exception)
    ):
        error = error.__context__
    if isinstance(error, BadInput | Inexact):
        return RankExit(Ending.REFUSED, now, str(error))
    if isinstance(error, NotFinite):
        return RankExit(Ending.NOT_FINITE, now, f"{error}, and job.recovery.on_nan is stop")
    first_line = next(iter(str(error).strip().splitlines()), "")[:2000]
    message = f"{type(error).__name__}: {first_line}".removesuffix(": ") + _missing_input_hint(error, run)
    if (
        "script" in run.config
        and os.environ.get("WORLD_SIZE") == "1"
        and any(
            re.search(r"init_process_group|cuda\.set_device", frame.line or "")
            for frame in traceback.extract_tb(error.__traceback__)
        )
    ):
        message += ". If the script takes RANK for a sign of GPUs, run it with script.plain=true"
    lost_a_peer = isinstance(error, RuntimeError) and bool(_LOST_PEER_MESSAGES.search(str(error)))
    return RankExit(Ending.CRASHED, now, redact(message), redact(_users_traceback(error)), lost_a_peer)


def _users_traceback(error: BaseException) -> str:
    """Format the traceback without the frames of Reprise and Hydra that lead to the user's code."""
    frames = error.__traceback__
    while frames and _FRAMEWORK_FILES.search(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    report.stack[:] = [frame for frame in report.stack if not _HOOK_FILES.search(frame.filename)]
    said = error.stderr if isinstance(error, subprocess.CalledProcessError) else None
    return "".join([*report.format(), os.fsdecode(said or "")[-2000:]])


def _missing_input_hint(error: BaseException, run: RunFolder) -> str:
    """Return a hint if `error` is about a file that the project has and the snapshot lacks, or else nothing."""
    if not isinstance(error, FileNotFoundError):
        return ""
    named = error.filename or next(iter(re.findall(r"""['"]([^'"]+)['"]""", str(error))), None)
    if not isinstance(named, str | Path):
        return ""
    if run.facts.is_fenced and posix.access(named, os.F_OK) and not os.path.exists(named):
        return (
            ". The run that this one is made from has written that file, so it is hidden. If that run read it first, "
            "what it read is gone"
        )
    relative = os.path.relpath(named) if os.path.isabs(named) else named
    live = Path(run.facts.live_root, run.facts.start_folder, relative)
    if not live.exists() or Path(named).exists():
        return ""
    return f". It is in your project but not in the snapshot: add {os.fspath(relative)!r} to job.inputs"
