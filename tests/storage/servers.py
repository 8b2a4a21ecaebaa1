"""Servers for the tests of remote paths. All listen on loopback."""

import contextlib
import dataclasses
import functools
import http.server
import json
import re
import socket
import socketserver
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit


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
    requests: int = 0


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
        self.site.requests += 1
        if self.site.statuses:
            return self.answer(self.site.statuses.pop(0), b"")
        if self.path.startswith("/api/"):
            return self.hub_api()
        self.path = self.path.removeprefix("/owner/repo/resolve/main")
        file = Path(self.translate_path(self.path))
        if file.is_dir() and not self.site.indexes:
            return self.send_error(404)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (asked and self.site.ranges and file.is_file()):
            return super().do_GET()
        data, start = file.read_bytes(), int(asked[1])
        part = data[start : int(asked[2] or len(data)) + 1]
        headers = {
            "Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}",
            "ETag": f'"{file.stat().st_mtime_ns}"',
        }
        return self.answer(206 if part else 416, part, headers)

    def hub_api(self):
        route = re.fullmatch(r"/api/models/owner/repo(/tree/main)?/?(.*)", urlsplit(self.path).path)
        if not route:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not route[1]:
            return self.answer(200, b'{"id": "owner/repo"}')
        if not (folder := self.site.root / unquote(route[2])).is_dir():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        listing = [
            {
                "type": "directory" if entry.is_dir() else "file",
                "path": str(entry.relative_to(self.site.root)),
                "size": entry.stat().st_size,
                "oid": "0",
            }
            for entry in folder.iterdir()
        ]
        return self.answer(200, json.dumps(listing).encode())

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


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
                    if wire.refusal:
                        self.request.sendall(wire.refusal)
                        break
                    server.sendall(data)
                server.shutdown(socket.SHUT_RDWR)

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size = 128

    return serving(Server(("127.0.0.1", 0), Handler))
