"""Runs as Python starts. In a slot or a local supervisor, it has a server run that module, and never returns."""

import os
import sys

SLOT, SUPERVISOR = "rank_runtime.supervisor.slots.slot", "rank_runtime.supervisor.main"
# Python, the loader, torch and its math libraries read these as they start.
READ_AT_START_UP = (
    "PYTHON",
    "LD_",
    "OMP_",
    "MKL_",
    "OPENBLAS_",
    "ATEN_",
    "ONEDNN_",
    "DNNL_",
    "TORCH_",
    "PYTORCH_",
    "CUDA_",
)


def connect(path, wanted, env):
    """Starts the server if there is none. Returns None if that cannot import what is wanted."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection.connect_ex(path):
            import subprocess

            server = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    os.path.join(os.path.dirname(__file__), "server.py"),
                    path,
                    json.dumps(wanted),
                ],
                env={
                    name: value for name, value in env.items() if not name.startswith(("SLURM", "REPRISE_"))
                },
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            with server.stdout:
                if b"listening\n" not in server.stdout or connection.connect_ex(path):
                    return None
        connection.recv(16)  # With the lock held until here, the server cannot leave in between.
    return connection


def run_in_server(module):
    if module == SLOT and "REPRISE_WARM_UP" not in os.environ:
        return
    request = (
        json.loads(os.environ["REPRISE_WARM_UP"])
        if module == SLOT
        else {"env": {}, "hooks": [], "modules": []}
    )
    env = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **os.environ, **request["env"]}
    folders = filter(None, env.get("PYTHONPATH", "").split(":"))
    if env.get("LD_PRELOAD") or any(
        each[0] != "/" or os.path.exists(f"{each}/sitecustomize.py") for each in folders
    ):
        return  # That code would run once for all.
    wanted = {"module": module, "hooks": request["hooks"], "modules": request["modules"]}
    key = [
        os.getuid(),
        sys.executable,
        wanted,
        sorted(each for each in env.items() if each[0].startswith(READ_AT_START_UP)),
    ]
    descriptors = [
        each for each in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{each}")
    ]
    passed_on = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    path = f"{os.environ['REPRISE_TEST_SERVERS']}/{zlib.crc32(repr(key).encode())}"
    if not (connection := connect(path, wanted, env)):
        del os.environ["REPRISE_TEST_SERVERS"]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    place = {"argv": sys.orig_argv, "env": dict(os.environ), "cwd": os.getcwd(), "descriptors": descriptors}
    socket.send_fds(connection, [json.dumps(place).encode()], descriptors)
    for each in descriptors:  # Or the other end of a pipe would not see the fork close it.
        os.close(each)
    pid = int(connection.recv(16))
    for number in passed_on:
        signal.signal(number, lambda number, _: os.path.exists(f"/proc/{pid}") and os.kill(pid, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    os._exit(int(connection.recv(16) or 1))


for name in {SLOT, SUPERVISOR}.intersection(sys.orig_argv[:5]):
    import fcntl
    import json
    import signal
    import socket
    import zlib

    run_in_server(name)
