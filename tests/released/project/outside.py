"""Saves to the folder that it is given, and to one that no argument names."""

import os
import random
import sys
from pathlib import Path

for folder in (Path(sys.argv[1]), Path(os.environ["SCRATCH"])):
    folder.mkdir(exist_ok=True)
    (folder / "model.txt").write_text(repr(random.random()))
