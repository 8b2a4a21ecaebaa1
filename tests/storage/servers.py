"""Servers for the tests of remote paths. All listen on loopback."""

import contextlib
import dataclasses
import functools
import hashlib
import http.server
import json
import math
import re
import socket
import socketserver
import threading
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    server.handle_error = lambda *_: None  # Clients hang up on answers that they do not need.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclasses.dataclass
class Site:
    """A folder, and how the web server that has it behaves."""

    root: Path
    ranges: bool = True
    indexes: bool = True
    statuses: list[int] = dataclasses.field(default_factory=list)
    """What the next requests are answered with."""
    retry_after: str | None = None
    redirects: bool = False
    """Whether a file is answered by a signed link to `cdn`, as on the Hub."""
    commit: str = "c0" * 20
    cdn: str = ""
    signature: int = 0
    """Links with an earlier one have expired."""
    stalls: bool = False
    """Whether ranges after a file's first get no answer."""
    answers: float = math.inf
    """How many requests get an answer at all."""
    denied: str | None = None
    """A regex for the paths that are answered with 403."""
    log: list["Logged"] = dataclasses.field(default_factory=list)

    @property
    def requests(self):
        return len(self.log)

    @property
    def sent(self):
        return sum(request.size for request in self.log)


@dataclasses.dataclass
class Logged:
    path: str
    authorization: str | None
    size: int = 0


_REVISION = r"(?:main|refs%2Fpr%2F1|[0-9a-f]{40})"
_PAGE = 5


class _Files(http.server.SimpleHTTPRequestHandler):
    """Python's own server, with ranges, and the routes of the Hugging Face Hub for `owner/repo`."""

    def __init__(self, site, *args):
        self.site = site
        super().__init__(*args, directory=site.root)

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        site, self.logged = self.site, Logged(self.path, self.headers.get("Authorization"))
        site.log.append(self.logged)
        if len(site.log) > site.answers:
            return self.rfile.read()
        if site.denied and re.fullmatch(site.denied, self.path):
            return self.answer(403, b"")
        if site.statuses:
            headers = {"Retry-After": site.retry_after} if site.retry_after else {}
            return self.answer(site.statuses.pop(0), b"", headers)
        if self.path.startswith("/api/"):
            return self.hub_api()
        self.path = re.sub(rf"^/owner/repo/resolve/{_REVISION}", "", self.path)
        file, signed = Path(self.translate_path(self.path)), re.search(r"\?cdn=(\d+)", self.path)
        if signed and int(signed[1]) < site.signature:
            return self.answer(403, b"")
        if site.redirects and file.is_file() and not signed:
            link = f"{site.cdn}{urlsplit(self.path).path}?cdn={site.signature}"
            headers = {
                "Location": link,
                "X-Repo-Commit": site.commit,
                "X-Linked-Etag": _sha256(file),
            }
            return self.answer(302, b"", {**headers, "X-Linked-Size": file.stat().st_size})
        if file.is_dir() and not site.indexes:
            return self.send_error(404)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (asked and site.ranges and file.is_file()):
            return super().do_GET()
        start, size = int(asked[1]), file.stat().st_size
        if start and site.stalls:
            return self.rfile.read()
        with file.open("rb") as opened:
            opened.seek(start)
            part = opened.read(int(asked[2] or size) + 1 - start)
        headers = {
            "Content-Range": f"bytes {start}-{start + len(part) - 1}/{size}",
            "ETag": f'"{file.stat().st_mtime_ns}"',
        }
        return self.answer(206 if part else 416, part, headers)

    def hub_api(self):
        url = urlsplit(self.path)
        route = re.fullmatch(r"/api/models/owner/repo(?:/(tree|revision)/([^/]+))?/?(.*)", url.path)
        if not route:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if route[2] and not re.fullmatch(_REVISION, route[2]):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if route[1] != "tree":
            return self.answer(
                200, json.dumps({"id": "owner/repo", "sha": self.site.commit}).encode()
            )
        if not (folder := self.site.root / unquote(route[3])).is_dir():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        entries, at = sorted(folder.iterdir()), int(parse_qs(url.query).get("cursor", [0])[0])
        listing = [
            {
                "type": "directory" if entry.is_dir() else "file",
                "path": str(entry.relative_to(self.site.root)),
                "size": (size := entry.stat().st_size),
                "oid": "0",
                "lfs": entry.is_file() and {"oid": _sha256(entry), "size": size, "pointerSize": 1},
            }
            for entry in entries[at : at + _PAGE]
        ]
        listing = [{key: x for key, x in entry.items() if x is not False} for entry in listing]
        following = f'<http://{self.headers["Host"]}{url.path}?cursor={at + _PAGE}>; rel="next"'
        headers = {"Link": following} if at + _PAGE < len(entries) else {}
        return self.answer(200, json.dumps(listing).encode(), headers)

    def answer(self, status, body, headers=None):
        self.logged.size = len(body)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _sha256(file):
    return _digest(file, file.stat().st_mtime_ns)


@functools.cache
def _digest(file, _):
    return hashlib.sha256(file.read_bytes()).hexdigest()


class _WebServer(http.server.ThreadingHTTPServer):
    request_queue_size = 128


def web_server(site):
    return serving(_WebServer(("127.0.0.1", 0), functools.partial(_Files, site)))


@dataclasses.dataclass
class Wire:
    """What passes between clients and a server."""

    received: int = 0
    cuts: int = 0
    """How many of the next long answers are cut in the middle."""
    refusal: bytes = b""
    """An answer that every request gets instead."""
    once: list[bytes] = dataclasses.field(default_factory=list)
    """Answers that the next requests get instead."""
    flips: int = 0
    """How many of the next runs of `MARK` from a client are changed on their way."""
    heard: bytearray = dataclasses.field(default_factory=bytearray)
    """What the clients have sent."""


MARK = b"mark" * 4
_LONG_ANSWER = 100_000


def relay(wire, target):
    """Stands in front of the server at `target`, and does to its answers what `wire` says."""
    address = ("127.0.0.1", urlsplit(target).port)

    class Handler(socketserver.BaseRequestHandler):
        answered = 0

        def handle(self):
            with socket.create_connection(address) as server, contextlib.suppress(OSError):
                threading.Thread(target=self.forward, args=(server,), daemon=True).start()
                while data := server.recv(1 << 14):
                    self.answered += len(data)
                    if wire.cuts and self.answered > _LONG_ANSWER:
                        wire.cuts -= 1
                        break
                    wire.received += len(data)
                    self.request.sendall(data)
                self.request.shutdown(socket.SHUT_RDWR)

        def forward(self, server):
            with contextlib.suppress(OSError):
                while data := self.request.recv(1 << 14):
                    self.answered = 0
                    wire.heard += data
                    if answer := wire.once.pop() if wire.once else wire.refusal:
                        self.request.sendall(answer)
                        break
                    if wire.flips and MARK in data:
                        wire.flips, data = wire.flips - 1, data.replace(MARK, MARK.upper(), 1)
                    server.sendall(re.sub(rb"^GET http://[^/]*", b"GET ", data))  # As a proxy does.
                server.shutdown(socket.SHUT_RDWR)

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size = 128

    return serving(Server(("127.0.0.1", 0), Handler))
