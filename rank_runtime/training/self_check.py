"""`python -m rank_runtime.training.self_check DEVICE` loads all that a rank does, for `reprise doctor`."""

import importlib
import platform
import sys

import torch

if __name__ == "__main__":
    importlib.import_module("rank_runtime.training.start_up")
    if sys.argv[1] != "cpu" and not torch.cuda.is_available():
        sys.exit("torch finds no usable GPU")
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, {torch.cuda.device_count()} GPU(s)"
    )
