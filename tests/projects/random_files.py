"""Carries out the steps in `steps.json`, and notes in `seen` how each went and what the disk then held."""

import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import safetensors.torch
import torch

import rank_runtime as rt

ROOTS = {
    "scratch": os.environ["SCRATCH"],
    "home": Path.home(),
    "data_features": sys.argv[1] + "_features",
    "linked": "linked",
}


def spelled(root, name, spelling):
    path = f"{ROOTS[root]}/{name}"
    dotted = f"{ROOTS[root]}/../{root}/./{name}"
    return [path, Path(path), os.path.relpath(path), dotted, os.path.abspath(path)][spelling]


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def carry_out(kind, path, other, number):
    calls = {
        "write": lambda: write(path, "w", f"step {number}\n"),
        "append": lambda: write(path, "a", f"more {number}\n"),
        "update": lambda: write(path, "r+", "changed"),
        "save": lambda: torch.save(number, path),
        "safetensors": lambda: safetensors.torch.save_file({"w": torch.tensor(number)}, path),
        "mkdir": lambda: os.makedirs(path),
        "rename": lambda: os.rename(path, other),
        "symlink": lambda: os.symlink(os.path.realpath(other), path),
        "link": lambda: os.link(other, path),
        "remove": lambda: os.remove(path),
        "rmtree": lambda: shutil.rmtree(path),
        "chmod": lambda: os.chmod(path, 0o700),
        "copy": lambda: shutil.copyfile(other, path),
        "list": lambda: sorted(os.listdir(path)),
        "plant": lambda: write(path, "w", os.environ.get("PLANTED", "0")),
    }
    try:
        return calls[kind]() if kind == "list" else calls[kind]() and None
    except Exception as error:
        return getattr(error, "errno", None) or "failed"


def content_of(path):
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():
        return {each.name: content_of(each) for each in sorted(path.iterdir())}
    data = path.read_bytes()
    return (
        len(data) if b"data.pkl" in data else zlib.crc32(data)
    )  # Each of torch's files has an id of its own.


rt.track(model=torch.nn.Linear(1, 1))
for _ in rt.steps(1):
    pass
steps = [] if os.environ.get("IDLE") == "1" else json.loads(Path("steps.json").read_text())
with open("seen", "w") as seen:
    for number, (kind, path, other) in enumerate(steps):
        result = carry_out(kind, spelled(*path), spelled(*other), number)
        print(
            kind,
            path,
            other,
            result,
            [content_of(Path(root, "").resolve()) for root in ROOTS.values()],
            file=seen,
        )
