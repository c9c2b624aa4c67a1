"""`supervisor.py SOCKET RUN_FOLDER ALLOCATION`: a supervisor whose slots are forked by the server."""

import sys
from pathlib import Path

from rank_runtime.supervisor import backends, main

if __name__ == "__main__":
    client = [sys.executable, "-I", "-S", str(Path(__file__).with_name("client.py")), sys.argv[1]]
    usual = backends.slot_argv
    backends.slot_argv = lambda shape: [*client, *usual(shape)]
    main.run(sys.argv[2:])
