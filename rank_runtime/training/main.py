"""The entry point of a rank: `python -m rank_runtime.training.main RUN_FOLDER ELEMENT ATTEMPT`.

A process that `multiprocessing` spawns imports this module again, which points it at the snapshot. It would skip
a module that is named `__main__`.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from rank_runtime import signals
from rank_runtime.hooks.imports import import_from_snapshot
from rank_runtime.hooks.install import install_before_torch
from rank_runtime.loop.failures import rank_exit_for
from rank_runtime.loop.interruption import Interrupted, Interruption
from rank_runtime.loop.shutdown import exit_fast_if_safe, exit_now, join_threads_in_torch
from rank_runtime.record.attempt import Attempt, RankExit
from rank_runtime.record.entries import Ending
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.heartbeat import TIME_TO_EXIT_S
from rank_runtime.record.notes import save_notes
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter
from rank_runtime.tracking.uploader import is_uploading


def main(attempt: Attempt) -> None:
    """Run the rank, write how it ended for the supervisor, and exit."""
    rank, preloaded = int(os.environ["RANK"]), set(sys.modules)
    folder = attempt.folder
    install_before_torch(attempt)
    heartbeat_writer = HeartbeatWriter(folder.heartbeat(rank))
    faulthandler.enable()
    stack_descriptor = os.open(folder.stack(rank), os.O_WRONLY | os.O_CREAT, 0o666)
    faulthandler.register(signals.DUMP_STACKS, stack_descriptor)
    interruption = Interruption(heartbeat_writer)
    interruption.listen()
    try:
        # This loads torch, which is slow, so the signal handler is installed first.
        from rank_runtime.training.start_up import RankLifecycle

        RankLifecycle(attempt, heartbeat_writer, interruption, stack_descriptor).run()
        rank_exit = RankExit(
            Ending.SUCCEEDED,
            time.time(),
            handles_signals=rank == 0 and interruption.may_be_handled_by_user_code(),
            ignored_signals=interruption.ignored_signals(),
        )
    except Interrupted:
        rank_exit = RankExit(Ending.INTERRUPTED, time.time())
    except BaseException as error:
        rank_exit = rank_exit_for(error, attempt.run)
        print(rank_exit.traceback or rank_exit.message, file=sys.stderr)
    if os.getpid() != heartbeat_writer.heartbeat.pid:
        # This is a child that the user's code forked, and it must not report for the rank.
        os._exit(rank_exit.ending is not Ending.SUCCEEDED)
    # Python's shutdown would replace our handler with the default one, and a late signal would kill the rank.
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    save_notes()
    with suppress(OSError):
        rank_exit.write(folder.rank_exit(rank))
    if rank_exit.ending is not Ending.SUCCEEDED or is_uploading():
        exit_now(has_succeeded=rank_exit.ending is Ending.SUCCEEDED)
    watch = threading.Timer(TIME_TO_EXIT_S, heartbeat_writer.beat)
    watch.daemon = True
    watch.start()
    exit_fast_if_safe(preloaded)
    heartbeat_writer.stop_counting()
    join_threads_in_torch()


if __name__ == "__main__":
    main(Attempt(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3])))
elif __name__ == "__mp_main__":
    _run = RunFolder(Path(sys.argv[1]))
    import_from_snapshot(Path(_run.facts.live_root), _run.code_of(int(sys.argv[2])), _run.facts.start_folder)
