"""`python -m prefect_reprise MODULE [ARG...]` runs a module of Reprise whatever else is on the path."""

import runpy
import sys

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
