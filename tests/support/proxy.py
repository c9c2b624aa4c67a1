"""A proxy on loopback that answers 503 for a while, as one does whose server is restarting."""

import selectors
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_UNAVAILABLE = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 0\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
)


@contextmanager
def flaky_proxy(url, num_failures):
    """Yields the proxy, with its `url` and the `failures_left`."""
    target = urlsplit(url)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                if not (request := self.request.recv(1 << 16)):
                    return
                if proxy.failures_left > 0:
                    proxy.failures_left -= 1
                    self.request.sendall(_UNAVAILABLE)
                    return
                with socket.create_connection((target.hostname, target.port)) as server:
                    server.sendall(request)
                    _relay(self.request, server)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads, proxy.failures_left = True, num_failures
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}{target.path}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def _relay(one, other):
    with selectors.DefaultSelector() as selector:
        selector.register(one, selectors.EVENT_READ, other)
        selector.register(other, selectors.EVENT_READ, one)
        while True:
            for key, _ in selector.select():
                if not (data := key.fileobj.recv(1 << 16)):
                    return
                key.data.sendall(data)
