"""Runs as Python starts. If a server has the module that `-m` names, it has that server run it, and never returns."""

import os
import sys


def run_in_server(path):
    import json
    import signal
    import socket

    descriptors = [
        each for each in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{each}")
    ]
    request = {"argv": sys.orig_argv, "env": dict(os.environ), "cwd": os.getcwd(), "descriptors": descriptors}
    passed_on = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(path)
    socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
    for each in descriptors:  # Or the other end of a pipe would not see the fork close it.
        os.close(each)
    pid = int(connection.recv(16))
    for number in passed_on:
        signal.signal(number, lambda number, _: os.path.exists(f"/proc/{pid}") and os.kill(pid, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    os._exit(int(connection.recv(16) or 1))


if "-m" in sys.orig_argv[:4]:
    socket_path = os.path.join(
        os.environ["REPRISE_TEST_SERVERS"], sys.orig_argv[sys.orig_argv.index("-m") + 1]
    )
    if os.path.exists(socket_path):
        run_in_server(socket_path)
