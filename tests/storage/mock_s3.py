"""One bucket of S3 on loopback, kept in a folder, which fails as it is told to."""

import re
import shutil
import threading
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.storage.server import HOST

HANG_UP, LOSE_REPLY, BREAK_OFF = "hang up", "lose the reply", "break off"
CODES = {400: "ExpiredToken", 403: "SignatureDoesNotMatch", 500: "InternalError", 503: "SlowDown"}


class Request(NamedTuple):
    method: str
    key: str
    part: str | None  # Its number on the way up, and its range on the way down.
    completes: bool


class Stored(NamedTuple):
    file: object
    etag: str
    mark: str | None


def _xml(**fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        store, url = self.server, urlsplit(self.path)
        self.key = unquote(url.path).lstrip("/").partition("/")[2]
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        part = self.query.get("partNumber") or self.headers.get("Range")
        completes = self.command == "POST" and "uploadId" in self.query
        request = Request(self.command, self.key, part, completes)
        with store.lock:
            fault = store.rule(request, self.headers)
            (store.failed if fault else store.served)[request] += 1
        if isinstance(fault, int):
            return self.reply(*self.error(fault, CODES.get(fault, "Other")))
        self.close_connection = bool(fault)
        if fault != HANG_UP:
            answer = getattr(self, self.command.lower())()
            if fault != LOSE_REPLY:
                self.reply(*answer, cut=fault == BREAK_OFF)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def reply(self, status, body, headers, cut=False):
        self.send_response_only(status)
        for header in ({"Content-Length": len(body)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def error(self, status, code):
        return status, _xml(Error=_xml(Code=code, Message=code)).encode(), {}

    def result(self, text):
        return 200, _xml(Result=text).encode(), {}

    def keep(self, contents):
        (file := self.server.folder / uuid.uuid4().hex).write_bytes(contents)
        return Stored(file, f'"{file.name}"', self.headers.get("x-amz-meta-upload"))

    def head(self):
        if not (found := self.server.objects.get(self.key)):
            return self.error(404, "NoSuchKey")
        headers = {"ETag": found.etag, "Content-Length": found.file.stat().st_size}
        return 200, b"", headers | ({"x-amz-meta-upload": found.mark} if found.mark else {})

    def get(self):
        if not self.key:
            return self.list()
        if not (found := self.server.objects.get(self.key)):
            return self.error(404, "NoSuchKey")
        if self.headers.get("If-Match", found.etag) != found.etag:
            return self.error(412, "PreconditionFailed")
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, found.file.read_bytes(), {"ETag": found.etag}
        size = found.file.stat().st_size
        first, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
        if first >= size:
            return self.error(416, "InvalidRange")
        with found.file.open("rb") as file:
            file.seek(first)
            headers = {"ETag": found.etag, "Content-Range": f"bytes {first}-{last}/{size}"}
            return 206, file.read(last + 1 - first), headers

    def list(self):
        rows = (
            _xml(Contents=_xml(Key=key, ETag=one.etag, Size=one.file.stat().st_size))
            for key, one in sorted(self.server.objects.items())
            if key.startswith(self.query["prefix"])
        )
        return self.result("".join(rows))

    def put(self):
        stored = self.keep(self.body)
        if "uploadId" in self.query:
            self.server.uploads[self.query["uploadId"]][1][int(self.query["partNumber"])] = stored
        else:
            self.server.objects[self.key] = stored
        return 200, b"", {"ETag": stored.etag}

    def post(self):
        if "uploads" in self.query:
            whole = self.keep(b"")
            self.server.uploads[whole.file.name] = whole, {}
            return self.result(_xml(UploadId=whole.file.name))
        if self.query["uploadId"] not in self.server.uploads:
            return self.error(404, "NoSuchUpload")
        whole, parts = self.server.uploads.pop(self.query["uploadId"])
        with whole.file.open("wb") as file:
            for number in re.findall(rb"<PartNumber>(\d+)<", self.body):
                file.write(parts[int(number)].file.read_bytes())
                parts[int(number)].file.unlink()
        self.server.objects[self.key] = whole
        return self.result(_xml(ETag=whole.etag))

    def delete(self):
        if "uploadId" not in self.query:
            self.server.objects.pop(self.key, None)
        elif not self.server.uploads.pop(self.query["uploadId"], None):
            return self.error(404, "NoSuchUpload")
        return 204, b"", {}

    def log_message(self, *_):
        pass


class Store(ThreadingHTTPServer):
    """`rule(request, headers)` may give a status, or one of the three ways to drop a connection."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__((HOST, 0), _Handler)
        self.folder, self.lock = folder, threading.Lock()
        self.objects, self.uploads = {}, {}
        self.served, self.failed = Counter(), Counter()
        self.rule = lambda request, headers: None
        folder.mkdir()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def read(self, key):
        return self.objects[key].file.read_bytes()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        shutil.rmtree(self.folder)
