"""Serves a folder on loopback with an object store's latency and speed for each connection.

`python -m benchmarks.slow_server FOLDER` prints the URL, and serves until its input is closed.
A request for `/requests` gives the number of requests since the last such one.
"""

import contextlib
import functools
import http.server
import os
import re
import sys
import threading
import time
from typing import Any

LATENCY_SECONDS, BYTES_A_SECOND = 0.05, 40e6
_BURST_BYTES = 1 << 20
_requested: list[str] = []


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path == "/requests":
            self._begin(204, {"Requests": len(_requested)})
            _requested.clear()
            return
        _requested.append(self.path)
        time.sleep(LATENCY_SECONDS)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        with contextlib.suppress(ConnectionError):
            if asked and os.path.isfile(path := self.translate_path(self.path)):
                self._send_range(path, int(asked[1]), int(asked[2]) + 1)
            else:
                super().do_GET()

    def _send_range(self, path: str, start: int, stop: int) -> None:
        state = os.stat(path)
        stop = min(stop, state.st_size)
        extent = f"bytes {start}-{stop - 1}/{state.st_size}"
        self._begin(
            206,
            {"Content-Length": stop - start, "Content-Range": extent, "ETag": state.st_mtime_ns},
        )
        with open(path, "rb") as file:
            while count := min(_BURST_BYTES, stop - start):
                time.sleep(count / BYTES_A_SECOND)
                start += self.connection.sendfile(file, start, count)

    def _begin(self, status: int, headers: dict[str, object]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_: Any) -> None:
        """Stays silent when a client hangs up."""


if __name__ == "__main__":
    server = _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=sys.argv[1]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
