"""SeaweedFS on loopback, a proxy in front of it that can refuse requests, and a plain client."""

import http.client
import json
import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST, BUCKET = "127.0.0.1", "runs"
ADMIN = ("admin", "admin-secret")
TRAINER = ("AKIATESTTESTTESTTEST", "made/up+secret/of/the/tests")
READER = ("reader", "reader-secret")
_ACTIONS = {
    ADMIN: ["Admin", "Read", "List", "Write"],
    TRAINER: [f"{action}:{BUCKET}" for action in ("Read", "List", "Write", "Tagging")],
    READER: [f"{action}:{BUCKET}" for action in ("Read", "List")],
}


def settings(port, keys=TRAINER):
    """The environment in which a client knows this server and these keys, and looks no further."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": keys[0],
        "AWS_SECRET_ACCESS_KEY": keys[1],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def client(port, keys):
    from botocore.config import Config
    from botocore.session import Session

    return Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://{HOST}:{port}",
        aws_access_key_id=keys[0],
        aws_secret_access_key=keys[1],
        config=Config(retries={"max_attempts": 0}, proxies={}),
    )


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def seaweed(program, folder, port):
    from botocore.exceptions import BotoCoreError, ClientError

    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for (key, secret), actions in _ACTIONS.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    others = [one for one in free_ports(8) if one != port]
    flags = dict(zip([*names, "s3.port.grpc"], others, strict=False)) | {
        "ip": HOST,
        "ip.bind": HOST,
        "s3.ip.bind": HOST,
        "master.telemetry": "false",
        "s3": "true",
        "s3.port": port,
        "s3.port.iceberg": 0,
        "s3.config": "s3.json",
        "dir": folder,
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
    }
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [program, "server", *(f"-{name}={value}" for name, value in flags.items())],
            cwd=folder,
            env={"HOME": str(folder)},
            stdout=log,
            stderr=log,
        )
    try:
        admin, deadline = client(port, ADMIN), time.monotonic() + 120
        for request in (admin.create_bucket, lambda **to: admin.put_object(**to, Key="up")):
            while True:
                try:
                    request(Bucket=BUCKET)
                    break
                except (BotoCoreError, ClientError):
                    running = server.poll() is None and time.monotonic() < deadline
                    assert running, (folder / "log").read_text()[-4000:]
                    time.sleep(0.25)
        yield server
    finally:
        server.kill()
        server.wait()


class _Forwarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if status := self.server.rule(self.command, self.path):
            headers, answer = [("Content-Length", "0")], b""
        else:
            upstream = http.client.HTTPConnection(HOST, self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, answer = response.status, response.read()
            headers = [one for one in response.getheaders() if one[0] != "Transfer-Encoding"]
            if response.chunked:
                headers.append(("Content-Length", str(len(answer))))
            upstream.close()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class Gate(ThreadingHTTPServer):
    """`rule(method, path)` may wait, or give a status to answer in the server's place."""

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Forwarding)
        self.upstream = upstream
        self.open()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def open(self):
        self.rule, self.requests = lambda method, path: None, []

    def refuse(self, method, part, status=500):
        self.rule = lambda asked, path: status if asked == method and part in path else None


class Prefix:
    """A part of the bucket, seen through botocore rather than through the trainer."""

    def __init__(self, s3, key):
        self._s3, self.key = s3, key

    def __str__(self):
        return f"s3://{BUCKET}/{self.key}"

    def __truediv__(self, name):
        return Prefix(self._s3, f"{self.key}/{name}")

    def names(self):
        pages = self._s3.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{self.key}/"
        )
        keys = (item["Key"] for page in pages for item in page.get("Contents", ()))
        return sorted(key.removeprefix(f"{self.key}/") for key in keys if not key.endswith("/"))

    def read(self):
        return self._s3.get_object(Bucket=BUCKET, Key=self.key)["Body"].read()

    def write(self, contents):
        self._s3.put_object(Bucket=BUCKET, Key=self.key, Body=contents)
        return self

    def delete(self):
        self._s3.delete_object(Bucket=BUCKET, Key=self.key)

    def put(self, path):
        path = Path(path)
        for file in filter(Path.is_file, path.rglob("*")):
            (self / file.relative_to(path).as_posix()).write(file.read_bytes())
        return self.write(path.read_bytes()) if path.is_file() else self

    def contents(self):
        return {name: (self / name).read() for name in self.names()}

    def get(self, folder):
        for name, contents in self.contents().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents)
        return folder

    def steps(self):
        """Of the checkpoints that have a manifest."""
        names = (self / "checkpoints").names()
        return [int(name[5:13]) for name in names if name.endswith("/manifest.json")]

    def records(self, kind="train"):
        lines = (self / "metrics.jsonl").read().splitlines()
        return [record for record in map(json.loads, lines) if record["kind"] == kind]

    def curve(self):
        return [[record["loss"], record["grad_norm"]] for record in self.records()]
