"""`server.py SOCKET WANTED`: imports what a slot or a supervisor needs, and forks one for each client."""

import fcntl
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress

_IDLE_S = 240


def serve(path):
    """Returns only in a forked child, with its client's connection. It ends when it is idle, or its socket is gone."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    print("listening")
    clients, used_at = {}, time.monotonic()
    with open(f"{path}.lock") as lock:
        while os.path.exists(path):
            for each in select.select([listener, *clients], [], [], 1)[0]:
                used_at = time.monotonic()
                if each is not listener:
                    pid, connection = clients.pop(each)
                    os.close(each)
                    with connection, suppress(OSError):
                        connection.send(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) % 256).encode())
                    continue
                connection, _ = listener.accept()
                if (pid := os.fork()) == 0:
                    listener.close()
                    for descriptor, (_, other) in clients.items():
                        os.close(descriptor)
                        other.close()
                    return connection
                clients[os.pidfd_open(pid)] = pid, connection
            if not clients and time.monotonic() > used_at + _IDLE_S:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(path)
    os._exit(0)


def take_the_clients_place(connection):
    connection.send(b"hello")
    message, received, *_ = socket.recv_fds(connection, 1 << 20, 256)
    place = json.loads(message)
    # The slot is told the numbers of its pipes, so first move all out of their way.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 512) for each in [*received, connection.fileno()]]
    for each in [*received, connection.detach()]:
        os.close(each)
    for source, number in zip(moved, place["descriptors"], strict=False):
        os.dup2(source, number)
        os.close(source)
    os.setsid()
    os.chdir(place["cwd"])
    os.environ.clear()
    os.environ.update(place["env"])
    sys.orig_argv, sys.argv = place["argv"], place["argv"][place["argv"].index("-m") + 1 :]
    tempfile.tempdir = None
    # The client sends nothing more, so the next event there is its death, which is then this process's too.
    for command, value in (
        (fcntl.F_SETOWN, os.getpid()),
        (fcntl.F_SETSIG, signal.SIGKILL),
        (fcntl.F_SETFL, os.O_ASYNC),
    ):
        fcntl.fcntl(moved[-1], command, value)
    os.write(moved[-1], str(os.getpid()).encode())


def run_slot(slot):
    del os.environ["REPRISE_TEST_SERVERS"]
    # Or a generator that the product fails to seed would still give every run the same numbers.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()

    def take_variables(_path, _argv, env, execve=os.execve):
        os.execve = execve
        os.environ.update(env)

    os.execve = take_variables  # The server has started under those that matter.
    slot.main()


if __name__ == "__main__":
    wanted = json.loads(sys.argv[2])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    gc.disable()
    module = importlib.import_module(wanted["module"])
    for hook in wanted["hooks"]:
        pkgutil.resolve_name(hook)()
    for name in wanted["modules"] or ["boto3"]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    take_the_clients_place(serve(sys.argv[1]))
    if wanted["modules"]:
        run_slot(module)
    else:
        module.run(sys.argv[1:])
        os._exit(0)
