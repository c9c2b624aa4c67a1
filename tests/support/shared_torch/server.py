"""`server.py FOLDER/MODULE PRELOAD...`: imports what the module needs, and forks it for each client."""

import fcntl
import gc
import importlib
import json
import os
import pkgutil
import re
import select
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import suppress

from rank_runtime.supervisor.slots import fork_server, slot

# Python, the loader, torch and its math libraries read these as they start.
READ_AT_START_UP = re.compile(r"PYTHON|LD_|OMP_|MKL_|OPENBLAS_|ATEN_|ONEDNN_|DNNL_|TORCH_|PYTORCH_|CUDA_")


def start_up_variables(env):
    return {name: value for name, value in env.items() if READ_AT_START_UP.match(name)}


def listen(path):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    print("listening")
    return listener


def serve(listener):
    """Returns only in a forked child, with its client's connection."""
    waited_for = {}
    while sys.stdin not in (ready := select.select([listener, sys.stdin, *waited_for], [], [])[0]):
        for each in ready:
            if each is listener:
                connection, _ = listener.accept()
                if (pid := os.fork()) == 0:
                    for other in (listener, *waited_for, *(each for _, each in waited_for.values())):
                        other.close()
                    return connection
                waited_for[open(os.pidfd_open(pid), "rb")] = pid, connection  # noqa: SIM115
            else:
                pid, connection = waited_for.pop(each)
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                with each, connection, suppress(OSError):
                    connection.send(str(code % 256).encode())
    shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)
    os._exit(0)


def take_the_clients_place(connection):
    message, received, *_ = socket.recv_fds(connection, 1 << 20, 256)
    request = json.loads(message)
    connection.send(str(os.getpid()).encode())
    # The client sends nothing more, so the next event there is its death, which is then this process's too.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    # The slot is told the numbers of its pipes, so first move all out of their way.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, 512) for each in [*received, connection.fileno()]]
    for each in [*received, connection.detach()]:
        os.close(each)
    for source, number in zip(moved, request["descriptors"], strict=False):
        os.dup2(source, number)
        os.close(source)
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.orig_argv = request["argv"]
    sys.argv = request["argv"][request["argv"].index("-m") + 1 :]
    tempfile.tempdir = None


def prepare_slot(ours):
    del os.environ["REPRISE_TEST_SERVERS"]
    # Or a generator that the product fails to seed would still give every run the same numbers.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()

    def execve_if_needed(path, argv, env, execve=os.execve):
        os.execve = execve
        if start_up_variables(env) != ours:
            execve(path, argv, env)
        os.environ.update(env)

    os.execve = execve_if_needed


if __name__ == "__main__":
    listener, variables = listen(sys.argv[1]), start_up_variables(os.environ)
    gc.disable()
    if is_slot := sys.argv[1].endswith(".slot"):
        for hook in fork_server.HOOKS:
            pkgutil.resolve_name(hook)()
    for module in (
        [*fork_server.PRELOADED, *sys.argv[2:]] if is_slot else [os.path.basename(sys.argv[1]), "boto3"]
    ):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    take_the_clients_place(serve(listener))
    if is_slot:
        prepare_slot(variables)
        slot.main()
    else:
        sys.modules["rank_runtime.supervisor.main"].run(sys.argv[1:])
        sys.stdout.flush()
        os._exit(0)
