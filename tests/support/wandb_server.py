"""A loopback endpoint that speaks just enough of W&B's protocol to take a run, and to let it resume."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.run_ids, self.lines, self.was_preempted = set(), {}, False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def rows(self, name):
        return [json.loads(line) for _, line in sorted(self.lines.get(f"wandb-{name}", {}).items())]

    def answer(self, operation, variables):
        project = {"id": "p", "name": "demo", "entity": {"id": "e", "name": "team"}}
        if operation == "UpsertBucket":
            self.run_ids.add(name := variables.get("name") or variables["id"])
            return {
                "upsertBucket": {
                    "bucket": {"id": name, "name": name, "displayName": name, "project": project}
                }
            }
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/files/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "RunResumeStatus":
            history = self.rows("history.jsonl")
            bucket = {
                "id": variables["name"],
                "name": variables["name"],
                "summaryMetrics": json.dumps([{}, *self.rows("summary.json")][-1]),
                "historyTail": json.dumps([json.dumps(row) for row in history[-1:]]),
                "historyLineCount": len(history),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "config": "{}",
                "tags": [],
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {**project, "bucket": bucket if variables["name"] in self.run_ids else None}}
        return {
            "viewer": {
                "id": "u",
                "entity": "team",
                "username": "someone",
                "flags": "{}",
                "teams": {"edges": []},
            }
        }

    def take(self, stream):
        self.was_preempted |= bool(stream.get("preempting"))
        for name, chunk in stream.get("files", {}).items():
            self.lines.setdefault(name, {}).update(enumerate(chunk["content"], chunk["offset"]))
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        asked = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("file_stream"):
            answer = self.server.take(asked)
        else:
            answer = {"data": self.server.answer(asked.get("operationName"), asked.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
