"""`client.py SOCKET SLOT COMMAND...`: has the server run the slot, and waits for as long as that lives."""

import json
import os
import socket
import sys

if __name__ == "__main__":
    descriptors = [
        each for each in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{each}")
    ]
    request = {"argv": sys.argv[2:], "env": dict(os.environ), "cwd": os.getcwd(), "descriptors": descriptors}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(sys.argv[1])
        socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
        for each in descriptors:  # Or the supervisor would not see the slot's end.
            os.close(each)
        connection.recv(1)
    os._exit(0)
