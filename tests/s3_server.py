"""A real S3 server on loopback, and a proxy in front of it that injects faults."""

import contextlib
import hashlib
import hmac
import http.client
import json
import os
import re
import secrets
import socket
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass
from html import unescape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

from harness import PATIENCE_S, wait_until

KEY_ID = "AKIDCKPTDTESTS"
SECRET = "a/secret+that-no-output-may-show"
BUCKET = "checkpoints"


def query_text(query):
    return "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))


def authorization(
    method, path, query, headers, region="us-east-1", key=(KEY_ID, SECRET), service="s3"
):
    """Signature Version 4 over exactly these headers."""
    names, stamp = sorted(headers), headers["x-amz-date"]
    lines = [method, path, query_text(query), *(f"{name}:{headers[name]}" for name in names)]
    request = "\n".join([*lines, "", ";".join(names), headers["x-amz-content-sha256"]])
    scope = f"{stamp[:8]}/{region}/{service}/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    digest = f"AWS4{key[1]}".encode()
    for message in [*scope.split("/"), text]:
        digest = hmac.digest(digest, message.encode(), "sha256")
    return (
        f"AWS4-HMAC-SHA256 Credential={key[0]}/{scope}, "
        f"SignedHeaders={';'.join(names)}, Signature={digest.hex()}"
    )


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes
    cut: bool = False  # the connection drops halfway through the body


def refusal(status, code, message="", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Reply(status, headers, body.encode())


def free_ports(count):
    """Below the range that outgoing connections take theirs from."""
    with contextlib.ExitStack() as stack:
        ports = []
        while len(ports) < count:
            probe, port = stack.enter_context(socket.socket()), 10000 + secrets.randbelow(20000)
            with contextlib.suppress(OSError):
                probe.bind(("127.0.0.1", port))
                ports.append(port)
        return ports


class Seaweed:
    """SeaweedFS, with one user and one bucket."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "data").mkdir()
        credentials = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        user = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        parts = ("master", "volume", "filer", "s3")
        names = [f"{part}.port{grpc}" for part in parts for grpc in ("", ".grpc")]
        options = dict(zip(names, free_ports(len(names)), strict=True)) | {
            "dir": "data",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": "64MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.domainName": "localhost",
            "s3.ip.bind": "127.0.0.1",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.port = options["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            wait_until(self.is_ready, "SeaweedFS stores objects")
        except BaseException:
            self.close()
            raise

    def is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        with contextlib.suppress(OSError):
            made = self.call("PUT", f"/{BUCKET}").status in (200, 409)
            # Once it has a volume, a server under 15 s old holds back every write.
            puts = (self.call("PUT", f"/{BUCKET}/ready", body=bytes(1 << 20)) for _ in range(2))
            return made and all(reply.status == 200 for reply in puts)

    def close(self):
        self.process.kill()
        self.process.wait()

    def send(self, method, target, headers, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        with contextlib.closing(connection):
            connection.request(method, target, body or None, headers)
            reply = connection.getresponse()
            return Reply(reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read())

    def call(self, method, path, query=None, body=b"", headers=None):
        headers = (headers or {}) | {
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
            "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
        }
        headers["authorization"] = authorization(method, path, query or {}, headers)
        return self.send(method, f"{path}?{query_text(query or {})}", headers, body)

    def environment(self, url=None):
        """Every AWS setting that a client needs, so that none of the user's own applies."""
        return {
            "AWS_ENDPOINT_URL": url or self.url,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SHARED_CREDENTIALS_FILE": str(self.folder / "no-credentials"),
            "AWS_CONFIG_FILE": str(self.folder / "no-config"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "*",
        }

    def use(self, monkeypatch, url=None):
        """Points this process and its children here, and gives a fresh remote."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.environment(url).items():
            monkeypatch.setenv(name, value)
        return f"s3://{BUCKET}/{secrets.token_hex(8)}"

    def keys(self, prefix, **query):
        reply = self.call("GET", f"/{BUCKET}", {"prefix": prefix, **query})
        assert reply.status == 200 and b"<IsTruncated>true" not in reply.body, reply
        return sorted(map(unescape, re.findall("<Key>(.*?)</Key>", reply.body.decode())))


class Request(BaseHTTPRequestHandler):
    """One request to the proxy."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def kind(self):
        """list, uploads, get, put, delete; and create, part, complete and abort of a multipart."""
        if "uploadId" in self.query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.command]
        if "uploads" in self.query:
            return "create" if self.command == "POST" else "uploads"
        return "list" if "list-type" in self.query else self.command.lower()

    def forward(self):
        """As it is, so the server checks the client's own signature."""
        return self.server.seaweed.send(self.command, self.path, dict(self.headers), self.body)

    def is_signed(self, **signer):
        given = self.headers["authorization"]
        names = re.search("SignedHeaders=(.*?),", given)[1].split(";")
        headers = {name: self.headers[name] for name in names}
        return given == authorization(self.command, self.key, self.query, headers, **signer)

    def resign(self, **query):
        """Forwards it, with more in its query, under the proxy's signature."""
        names = ("range", "content-md5", "if-none-match")
        kept = {name: self.headers[name] for name in names if name in self.headers}
        return self.server.seaweed.call(self.command, self.key, self.query | query, self.body, kept)

    def serve(self):
        size = int(self.headers.get("content-length", 0))
        self.body, url = self.rfile.read(size), urlsplit(self.path)
        self.key, self.query = url.path, dict(parse_qsl(url.query, keep_blank_values=True))
        self.server.seen.append((self.kind, self.key))
        reply = self.server.handle(self) if len(self.body) == size else None
        self.close_connection = reply is None or reply.cut
        if reply is None:
            return
        self.send_response_only(reply.status)
        for name, value in (reply.headers | {"content-length": len(reply.body)}).items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)

    do_GET = do_PUT = do_POST = do_DELETE = serve

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()


class Proxy(ThreadingHTTPServer):
    """`handle(request)` gives each request's Reply, or None to drop the connection."""

    request_queue_size = 64

    def __init__(self, seaweed, tls=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.seaweed, self.seen, self.handle = seaweed, [], Request.forward
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def count(self, *kinds):
        return sum(kind in kinds for kind, _ in self.seen)


class Gate:
    """Holds the first request that `matches`, before or after the server has served it."""

    def __init__(self, matches, after=False):
        self.matches, self.after, self.lock = matches, after, threading.Lock()
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, request, onward=lambda request: request.forward()):
        if not (self.matches(request) and self.lock.acquire(blocking=False)):
            return onward(request)
        reply = onward(request) if self.after else None
        self.reached.set()
        self.opened.wait(PATIENCE_S)
        return reply or onward(request)

    def wait(self):
        assert self.reached.wait(PATIENCE_S)


def asks(kind, suffix=""):
    return lambda request: request.kind == kind and request.key.endswith(suffix)
