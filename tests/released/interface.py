"""What the manual shows, and a program can depend on: flags, config keys, and the calls of `rt` and the flows."""

import dataclasses
import inspect

import prefect_reprise
import rank_runtime as rt
from prefect_reprise.cli.app import app
from rank_runtime.config.schema import GitSource, Job, Wandb
from rank_runtime.config.script import Script
from rank_runtime.config.trees import dotted
from rank_runtime.loop.rank import Context
from rank_runtime.s3.store import JobStore


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [f"{each.kind.description} {each.replace(annotation=each.empty)}" for each in parameters]


def _flags(command):
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    return sorted(
        name for argument in arguments if argument.show for name in argument.names if name.startswith("-")
    )


def _config_defaults():
    job = Job(run_name="train", wandb=Wandb(), code={"git": GitSource(url="url")})
    config = {"job": job.model_dump(), "script": Script(file="train.py").model_dump()}
    return {key: value for key, value in dotted(config) if not (isinstance(value, dict) and value)}


def describe_interface():
    functions = {f"rt.{name}": getattr(rt, name) for name in rt.__all__}
    functions |= {f"ctx.store.{name}": getattr(JobStore, name) for name in ("put", "get", "exists")}
    signatures = {name: _parameters(function) for name, function in functions.items()}
    for name in (
        "train",
        "reproduce",
    ):  # The manual gives their parameters by name, and `run_folder` is our own.
        by_name = (
            each.replace("positional or keyword", "keyword-only")
            for each in _parameters(getattr(prefect_reprise, name).fn)
        )
        signatures[name] = [each for each in by_name if "run_folder" not in each]
    return {
        "flags": {command: _flags(command) for command in app if not command.startswith("-")},
        "config": _config_defaults(),
        "signatures": signatures,
        "context": [field.name for field in dataclasses.fields(Context)],
    }
