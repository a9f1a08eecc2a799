"""A wandb server on loopback, with as much of the protocol as the real client needs of it.

It keeps each run's history as the client streams it, by line offset, and each saved view.
"""

import base64
import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "k" * 40
ENTITY = "team"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.views, self.unknown = {}, [], []
        self.failure = None
        """A status with which to answer everything."""

    def handle_error(self, request, client_address):
        """Clients hang up at any time."""

    def history(self, run_id):
        return [json.loads(line) for _, line in sorted(self.runs[run_id]["lines"].items())]

    def stream(self, run_id, body):
        run = self.runs[run_id]
        chunk = body.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
        run["lines"].update(enumerate(chunk["content"], chunk["offset"]))
        if body.get("complete"):
            run["exit_code"] = body["exitcode"]

    def graphql(self, query, given):
        name = re.search(r"(?:query|mutation)\s*(\w*)", query)[1]
        owner = {"id": "entity", "name": ENTITY}
        if "upsertBucket(" in query:
            run_id = given.get("name") or given["id"]
            run = self.runs.setdefault(run_id, {"lines": {}, "config": "{}"})
            run |= {
                key: given[key] for key in ("config", "project", "displayName") if given.get(key)
            }
            project = {"id": "project", "name": run["project"], "entity": owner}
            bucket = {"id": run_id, "name": run_id, "displayName": run.get("displayName")}
            return {"upsertBucket": {"bucket": bucket | {"project": project}}}
        if name == "RunResumeStatus":
            bucket = self._resumed(given["name"]) if given["name"] in self.runs else None
            return {"model": {"id": "project", "entity": owner, "bucket": bucket}}
        if "createRunFiles(" in query:
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if "upsertView(" in query:
            self.views.append(given | {"id": f"view{len(self.views)}"})
            return {"upsertView": {"view": self.views[-1], "inserted": True}}
        if "allViews(" in query:
            return {"project": {"allViews": {"edges": [{"node": view} for view in self.views]}}}
        if "viewer" in query:
            user = {"id": "user", "entity": ENTITY, "username": "user", "flags": "{}"}
            return {"viewer": user | {"teams": {"edges": []}}}
        self.unknown.append(name)
        return {"serverInfo": {"features": []}}

    def _resumed(self, run_id):
        run = self.runs[run_id]
        lines = [line for _, line in sorted(run["lines"].items())]
        return {
            "id": run_id,
            "name": run_id,
            "config": run["config"],
            "wandbConfig": '{"t": 1}',  # The mark of a run that has started.
            "summaryMetrics": "{}",
            "historyLineCount": len(lines),
            "historyTail": json.dumps(lines[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, contents):
        body = json.dumps(contents).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw

    def do_PUT(self):
        self.body()
        self.answer(self.server.failure or 200, {})

    def do_POST(self):
        body, server = self.body(), self.server
        known = "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()
        if status := server.failure or 401 * (self.headers.get("Authorization") != known):
            self.answer(status, {"errors": [{"message": f"refused with {status}"}]})
        elif self.path == "/graphql":
            asked = json.loads(body)
            self.answer(200, {"data": server.graphql(asked["query"], asked.get("variables") or {})})
        elif self.path.endswith("/file_stream"):
            server.stream(self.path.split("/")[-2], json.loads(body))
            self.answer(200, {})
        else:
            self.answer(404, {})


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
