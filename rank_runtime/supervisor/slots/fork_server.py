"""Warm ranks: a slot imports torch once, and forks a fresh rank for each attempt.

The slot touches neither CUDA nor the user's code and starts no thread, so a fork of it behaves like a new
process.
"""

import gc
import importlib
import json
import os
import pkgutil
import runpy
import sys
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rank_runtime.config.schema import Shape

_WARM_UP_REQUEST = "REPRISE_WARM_UP"
FORKED_SLOTS = "REPRISE_FORKED_SLOTS"
"""Names the variable that lists, for each slot to fork, the descriptors of its commands and its events."""
HOOKS = ("rank_runtime.hooks.files.native_files:install", "rank_runtime.hooks.files.file_functions:install")
"""They come before all imports, or a library could take a function by name before the hook is on it."""
PRELOADED = (
    *("rank_runtime.hooks.install", "rank_runtime.training.start_up", "rank_runtime.api"),
    *("rank_runtime.hooks.libraries", "rank_runtime.hooks.variables"),
    *("torch._dynamo", "torch._inductor.config"),
)
_READ_AFTER_START_UP = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "PWD",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "REPRISE_SCRIPT_RESUMES",
)
_ORIGINAL_VARIABLES = "REPRISE_VARIABLES_BEFORE_WARM_UP"
_NVML_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_is_forked = False


def _start_up_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _READ_AFTER_START_UP}


def warm_up_variables(command: dict[str, Any], more_modules: Iterable[str]) -> dict[str, str]:
    """Return the environment variables that make a slot warm up for ranks like those that `command` starts."""
    request = {
        "env": _start_up_variables(command["env"]),
        "hooks": HOOKS if command["has_stand_ins"] else HOOKS[:1],
        "modules": [*PRELOADED, *more_modules],
        "ranks_per_node": command["ranks_per_node"],
    }
    return {_WARM_UP_REQUEST: json.dumps(request)}


def rank_variables(rank: int, local_rank: int, ranks_per_node: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "ROLE_RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "GROUP_RANK": str(rank // ranks_per_node),
    }


@dataclass(frozen=True)
class ForkServer:
    """The state of a slot that has preloaded torch: the start-up variables under which it did so."""

    env: dict[str, str]

    def can_fork(self, command: dict[str, Any]) -> bool:
        """True if the rank needs no prefix and the same start-up variables, which a running Python cannot change."""
        return not command["prefix"] and _start_up_variables(command["env"]) == self.env


def reexec_with_rank_variables(rank: int, local_rank: int) -> None:
    """Execute this slot again under the ranks' variables, if it is to warm up and has not done so yet.

    It cannot simply inherit them: `srun` and the supervisor must not run under the user's LD_PRELOAD, say.
    """
    if _WARM_UP_REQUEST in os.environ and _ORIGINAL_VARIABLES not in os.environ:
        request = json.loads(os.environ[_WARM_UP_REQUEST])
        originals = json.dumps({name: os.environ.get(name) for name in [*request["env"], _NVML_CUDA_CHECK]})
        placement = rank_variables(rank, local_rank, request["ranks_per_node"])
        # Without the NVML check, torch.cuda.is_available() would initialise the driver.
        env = {
            _NVML_CUDA_CHECK: "1",
            **os.environ,
            **request["env"],
            **placement,
            _ORIGINAL_VARIABLES: originals,
        }
        os.execve(sys.executable, sys.orig_argv, env)


def _restore_variables() -> None:
    """Undo `reexec_with_rank_variables`, so that no rank inherits the variables of the first element."""
    _set_variables(json.loads(os.environ.pop(_ORIGINAL_VARIABLES)))


def fork_with(env: Mapping[str, str]) -> int:
    """Fork a child that has these variables from its first moment.

    LLVM's OpenMP, which conda's torch uses, reads OMP_NUM_THREADS anew inside the fork itself.
    """
    originals = {name: os.environ.get(name) for name in env}
    _set_variables(env)
    if pid := os.fork():
        _set_variables(originals)
    return pid


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def warm_up() -> ForkServer | None:
    """Preload the requested modules. Returns None if ranks must start cold."""
    if _WARM_UP_REQUEST not in os.environ:
        return None
    request = json.loads(os.environ.pop(_WARM_UP_REQUEST))
    gc.disable()
    try:
        for hook in request["hooks"]:
            pkgutil.resolve_name(hook)()
        for module in request["modules"]:
            importlib.import_module(module)
        from omegaconf import OmegaConf

        OmegaConf.resolve(OmegaConf.create())  # It imports more on first use.
    except Exception as error:
        print(f"Ranks start cold, since preloading failed: {error!r}", file=sys.stderr)
        return None
    finally:
        _restore_variables()
        gc.freeze()  # A rank's collector then never walks, and so never copies, what was imported.
        gc.enable()
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False  # They clean up the slot's resources, so a rank's exit must not run them.
    if _has_started_cuda():
        print("Ranks start cold, since a preloaded module has started CUDA.", file=sys.stderr)
        return None
    return ForkServer(request["env"])


def may_fork_slots(variables: Mapping[str, str], shape: "Shape") -> bool:
    """True if the first slot may fork the others, so that torch is imported only once.

    It may not if the user's code could run before the fork, where every slot would seem to be rank 0. Nor may
    it in another Python environment, which may run code of its own as it starts.
    """
    if _WARM_UP_REQUEST not in variables or shape.preload or shape.environment or shape.container:
        return False
    env = {**os.environ, **json.loads(variables[_WARM_UP_REQUEST])["env"]}
    return not (env.get("PYTHONPATH") or env.get("LD_PRELOAD"))  # PYTHONPATH can hold a sitecustomize.py.


def fork_slots() -> tuple[int, list[int]]:
    """Fork the slots that `FORKED_SLOTS` lists.

    Returns (0, their process ids) in the first slot, and (1, []), (2, []) and so on in the forked ones.
    """
    pipes = json.loads(os.environ.pop(FORKED_SLOTS, "[]"))
    number, forked = 0, []
    for index, ends in enumerate(pipes, 1):
        forked.append(os.fork())
        if forked[-1] == 0:
            number, forked = index, []
            os.setsid()
            for standard, descriptor in enumerate(ends):
                os.dup2(descriptor, standard)
            break
    for ends in pipes:  # An open copy would hide another slot's exit from the supervisor.
        for descriptor in ends:
            os.close(descriptor)
    return number, forked


def _has_started_cuda() -> bool:
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") in ("/dev/nvidia-uvm", "/dev/kfd"):
                return True
    return False


class BecomeRank(BaseException):
    """Raised in a forked rank to unwind the slot's stack, so that the rank runs and exits as a main program."""

    def __init__(self, arguments: list[str]) -> None:
        self.arguments = arguments


def is_warm() -> bool:
    """True in a rank that was forked from a warm slot."""
    return _is_forked


def run_rank(module: str, arguments: list[str]) -> None:
    """Run `module` as `__main__` in a forked rank, as `python -m` would."""
    global _is_forked
    _is_forked = True
    relative = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if not os.path.isabs(entry)]
    sys.path[:0] = [os.path.abspath(entry) for entry in relative if entry]
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
