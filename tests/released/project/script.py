import random
import sys
from pathlib import Path

draws = [random.random() for _ in range(int(sys.argv[2]))]
Path("draws.txt").write_text(repr(draws))
print("drew", len(draws))
