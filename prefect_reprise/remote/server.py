"""The cluster's end: it brings the mirror up to date, and runs the command there."""

import json
import os
import signal
import sys
import tarfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect_reprise.remote import MARK, PROTOCOL
from prefect_reprise.remote.mirror import Mirror
from prefect_reprise.tasks.find import find_run
from rank_runtime.errors import BadInput


def _answer(**fields: Any) -> None:
    """The mark sets it apart from whatever the login shell has printed."""
    sys.stdout.buffer.write(b"\n" + MARK + json.dumps(fields).encode() + b"\n")
    sys.stdout.buffer.flush()


def serve(run_command: Callable[[list[str]], int]) -> int:
    """Read one request from standard input, and return its command's exit code."""
    request = json.loads(sys.stdin.buffer.readline())
    if request["protocol"] != PROTOCOL:
        _answer()
        raise BadInput(
            "This machine and the cluster have different releases of Reprise. Upgrade the older one."
        )
    if "fetch" in request:
        _answer()
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", dereference=True) as archive:
            for number, path in enumerate(request["fetch"]):
                archive.add(path, str(number))
        return 0
    mirror = Mirror(request["key"], Path(request["root"]).name)
    if tree := request.get("tree"):
        _answer(lacking=(lacking := mirror.lacking(tree)))
        mirror.receive(tree, lacking, sys.stdin.buffer)
        (mirror.root / request["folder"]).mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        os.chdir(mirror.root / request["folder"])
    os.environ["PWD"] = os.getcwd()
    if not tree:
        _answer(has_run=(has_run := _has_run(request.get("run"))))
        if not has_run:
            return 0
    _leave_with_the_client()
    inside = f"{request['root']}/"
    return run_command(
        [
            f"{mirror.root}/{word.removeprefix(inside)}" if word.startswith(inside) else word
            for word in request["words"]
        ]
    )


def _has_run(name: str | None) -> bool:
    with suppress(BadInput):
        return name is None or bool(find_run(name))
    return False


def _leave_with_the_client() -> None:
    """With no terminal there is no hangup. A flow has a session of its own, so only the watching ends."""

    def watch(descriptor: int) -> None:
        while os.read(descriptor, 1 << 16):
            pass
        os.kill(os.getpid(), signal.SIGHUP)

    threading.Thread(target=watch, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
