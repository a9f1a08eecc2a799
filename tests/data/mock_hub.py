"""A Hugging Face Hub on loopback. Every `mock/NAME` holds the same data set.

`mock/flaky` fails the first try at each address. `mock/moving` gets a new commit, with other text,
after it was first asked for its head.
"""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from tests.data.helpers import jsonl, numbered
from tests.data.test_text_formats import parquet

COMMITS = ["a" * 40, "b" * 40]
TEXTS = numbered(400)
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train*}
  - {split: validation, path: data/val*}
---
"""


def _files(texts):
    return {
        "README.md": CARD.encode(),
        "data/train-0.parquet": parquet(texts[:150]),
        "data/train-1.parquet": parquet(texts[150:300]),
        "data/val-0.parquet": parquet(texts[300:]),
        "data/other.jsonl": jsonl(texts).encode(),
    }


FILES = dict(zip(COMMITS, [_files(TEXTS), _files(TEXTS[::-1])], strict=True))
_ROUTE = re.compile(r"(?:/api)?/datasets/mock/(\w+)(?:/([\w-]+)/([^/]+)/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", missing=0, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body) + missing, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        self.close_connection |= missing > 0

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, hub = unquote(urlparse(self.path).path), self.server
        route = _ROUTE.fullmatch(path)
        if not route or route[1] == "missing":
            return self.answer(404, X_Error_Code="RepoNotFound")
        name, verb, revision, rest = route.groups()
        hub.requests[name] += 1
        hub.tries[self.command, path] += 1
        if name == "flaky" and self.command == "GET" and hub.tries["GET", path] == 1:
            if rest and rest.endswith(("1.parquet", ".jsonl")):
                hub.failures["dropped"] += 1
                return self.answer(206, b"x", missing=999)
            if verb is None or rest.endswith("0.parquet"):
                hub.failures[429] += 1
                return self.answer(429, RateLimit='"api";r=0;t=0')
        moved = name == "moving" and hub.requests[name] > 1
        commit = revision if revision in COMMITS else COMMITS[moved]
        if verb in (None, "revision"):
            return self.answer(200, {"id": f"mock/{name}", "sha": commit})
        if verb == "paths-info":
            return self.answer(200, [])
        if verb == "tree":
            return self.list_folder(FILES[commit], rest)
        return self.send_file(FILES[commit].get(rest), commit)

    do_HEAD = do_POST = do_GET

    def list_folder(self, files, folder):
        deep = "recursive=true" in self.path.lower()
        listed = [] if folder else [{"type": "directory", "path": "data", "oid": "0"}]
        for path, content in files.items():
            parent = path.rpartition("/")[0]
            if parent == folder or (deep and not folder):
                listed.append({"type": "file", "path": path, "size": len(content), "oid": "0"})
        self.answer(200, listed) if listed else self.answer(404, X_Error_Code="EntryNotFound")

    def send_file(self, content, commit):
        if content is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"X_Repo_Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer(200, content, **headers)
        return self.answer(206, content[int(wanted[1]) : int(wanted[2]) + 1], **headers)


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.requests, hub.tries, hub.failures = Counter(), Counter(), Counter()
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
