"""`python -m prefect_reprise.tasks.verify.apart FIRST SECOND TOLERANCE`: a comparison in a process of its own.

Files that differ are opened, which may take some hundred megabytes. A flow lives for days on a login node, and must
not hold on to those.
"""

import json
import subprocess
import sys
from pathlib import Path

from prefect_reprise.tasks.models.verdict import Verdict
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.errors import BadInput
from rank_runtime.record.folder import RunFolder


def compare_apart(first: Record, second: Record, tolerance: float | None = None) -> Verdict:
    """Return what `compare` does. If its process is killed, as for its memory, the verdict is "unverifiable"."""
    arguments = [first.folder.root, second.folder.root, json.dumps(tolerance)]
    done = subprocess.run([sys.executable, "-P", "-m", __name__, *map(str, arguments)], capture_output=True)
    if done.returncode == 0:
        return Verdict.model_validate(json.loads(done.stdout.splitlines()[-1]))
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    problem = f"it was killed by signal {-done.returncode}" if done.returncode < 0 else said
    return Verdict.unverifiable(f"the comparison has failed: {problem}")


if __name__ == "__main__":
    before, after = (Record(RunFolder(Path(root))) for root in sys.argv[1:3])
    try:
        verdict = compare(before, after, json.loads(sys.argv[3]))
    except BadInput as error:
        verdict = Verdict.unverifiable(error)
    print(json.dumps(verdict.as_json()))
