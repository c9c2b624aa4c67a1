"""What the probe job runs on a compute node: `python -m prefect_reprise.doctor.on_node FOLDER`."""

import socket
import subprocess
import sys
from pathlib import Path

from rank_runtime.record.files import read_json, write_json

_TIMEOUT_S = 10


def main(folder: Path) -> None:
    asked = read_json(folder / "asked.json")

    def interpreter() -> str:
        done = subprocess.run(
            [*asked["python"], "rank_runtime.training.self_check", asked["device"]],
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            raise OSError(done.stderr.strip().rpartition("\n")[2])
        return done.stdout.strip().rpartition("\n")[2]

    def dask() -> str:
        socket.create_connection((asked["host"], asked["port"]), _TIMEOUT_S).close()
        return str(asked["host"])

    answers = {}
    for check in (interpreter, *([dask] if asked["needs_dask"] else [])):
        try:
            answers[check.__name__] = [True, check()]
        except OSError as error:
            answers[check.__name__] = [False, str(error)]
    write_json(folder / "answers.json", answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
