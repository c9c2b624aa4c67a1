"""Answers that MinIO never gives, and that other stores do."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rank_runtime.s3.store import Store, StoreError


@pytest.fixture
def answers(monkeypatch):
    """The status and error code of each coming answer."""
    planned = []

    class Handler(BaseHTTPRequestHandler):
        def do_DELETE(self):
            status, code = planned.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"<Error><Code>{code}</Code></Error>".encode() if code else b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "unused-by-this-server")
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield planned
        server.shutdown()


def test_a_slow_request_is_repeated_and_a_missing_object_counts_as_deleted(answers):
    store = Store(None)
    answers += [(400, "RequestTimeout"), (404, "NoSuchKey"), (400, "InvalidArgument"), (204, None)]
    store.delete("s3://bucket/key")

    with pytest.raises(StoreError, match="InvalidArgument"):
        store.delete("s3://bucket/key")
    assert answers == [(204, None)]
