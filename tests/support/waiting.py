import itertools
import os
import socket
import time

# A server may bind its port seconds later. So each process has its own, below those that the kernel hands out.
_FIRST_PORT = 12000 + os.getpid() % 200 * 100
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 100))


def wait_for(condition, what, timeout_s=240, every_s=0.2):
    """Returns the first truthy value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every_s)
    return value


def _is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_ports(count):
    return list(itertools.islice(filter(_is_free, itertools.islice(_PORTS, 100)), count))
