"""Imports what a slot preloads, prints the path of its socket, and forks a slot for each client."""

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

from rank_runtime.supervisor.slots import fork_server, slot

# Python, the loader, torch and its math libraries read these as they start.
READ_AT_START_UP = re.compile(r"PYTHON|LD_|OMP_|MKL_|OPENBLAS_|ATEN_|ONEDNN_|DNNL_|TORCH_|PYTORCH_|CUDA_")


def start_up_variables(env):
    return {name: value for name, value in env.items() if READ_AT_START_UP.match(name)}


def serve():
    """Returns only in a forked child, with its client's connection."""
    folder = tempfile.mkdtemp(prefix="torch-")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        print(f"{folder}/socket")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    shutil.rmtree(folder)
    os._exit(0)


def become_slot(connection):
    ours = start_up_variables(os.environ)
    message, received, *_ = socket.recv_fds(connection, 1 << 20, 256)
    request = json.loads(message)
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
    gc.disable()
    for hook in fork_server.HOOKS:
        pkgutil.resolve_name(hook)()
    for module in [*fork_server.PRELOADED, *sys.argv[1:]]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    become_slot(serve())
    slot.main()
