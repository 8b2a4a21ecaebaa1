"""The code that all kinds of server share: paths, retries and error messages."""

import abc
import contextlib
import email.utils
import functools
import operator
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Self, TypeVar

from paramtree._core.errors import AccessError, MissingPathError, ParamtreeError, printable
from paramtree._core.runtime import logs
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import DeniedError, EntryType, Location
from paramtree._storage.urls import without_secrets

T = TypeVar("T")

LONGEST_WAIT_SECONDS = 300
"""The longest wait that a server may ask for. This is the length of the Hub's rate window."""

_BUSY = (429, 503)
_FIRST_PAUSE_SECONDS = 0.25
_NOTICEABLE_SECONDS = 5


class Client(abc.ABC):
    """Talks to one kind of server.

    The abstract methods do for a URL what those of `Location` do. They raise their library's own
    exceptions, which `call` turns into ours.
    """

    attempts = 1
    """How often to try a request. More than once only where the library does not itself retry."""

    login = "Check your credentials"
    """The fix that an error suggests when the server denies access."""

    if_failing = "Check the address and the connection"
    """The fix that an error suggests when the server cannot be reached."""

    _answered = 0
    _quiet_until = 0.0

    @abc.abstractmethod
    def entry_type(self, url: str) -> EntryType: ...

    @abc.abstractmethod
    def entries(self, url: str) -> dict[str, EntryType]: ...

    @abc.abstractmethod
    def open(self, url: str) -> Blob: ...

    def open_small(self, url: str) -> Blob:
        """Opens a file that will be read whole, such as JSON."""
        return self.open(url)

    def if_missing(self, url: str) -> str:
        """Returns the fix that an error suggests when nothing is at an address."""
        return "Check the address"

    def split(self, url: str) -> tuple[str, str]:
        """Splits a URL into its directory and its last name."""
        scheme, _, path = url.partition("://")
        folder, _, name = path.rstrip("/").rpartition("/")
        return f"{scheme}://{folder or name}", name

    def join(self, url: str, name: str) -> str:
        """Returns the URL of an entry in a directory."""
        return f"{url.rstrip('/')}/{name}"

    def call(self, url: str, request: Callable[[], T]) -> T:
        """Makes a request, retries it if that may help, and turns its failure into our error."""
        failures, answered = 0, self._answered
        while True:
            try:
                result = request()
                self._answered += 1
                return result
            except ParamtreeError:
                raise
            except Exception as error:  # Each library has exceptions of its own, with no base.
                failure, status = error, status_of(error)
            # A server that turns some requests away while it answers others is only full.
            if status not in _BUSY or self._answered == answered:
                failures += 1
            headers = getattr(getattr(failure, "response", failure), "headers", None)
            wait = asked_wait(status, headers or {})
            hopeless = status and status < 500 and status not in (408, 429)
            if hopeless or failures >= self.attempts or wait > LONGEST_WAIT_SECONDS:
                break
            answered = self._answered
            self._pause(url, max(wait, _FIRST_PAUSE_SECONDS * 2 ** max(0, failures - 1)))
        # Raised out here, and with no cause, since the library's exception holds the whole URL.
        path = without_secrets(url)
        if status == 404:
            raise MissingPathError(path, "it was not found", damage.AGAIN)
        if status in (401, 403):
            raise self.denied(url, status)
        if status == 412:
            raise changed(path)
        said = str(failure).replace(url, path).partition("\n")[0]
        reason = re.sub(r"\w+://\S+", lambda found: without_secrets(found[0]), said)[:200]
        fix = f"Try again in {wait:,.0f} s, as the server asks" if wait else self.if_failing
        message = f"{path}: reading it failed ({reason or type(failure).__name__}). {fix}."
        raise AccessError(printable(message))

    def denied(self, url: str, status: int) -> DeniedError:
        """Makes the error for a request that is not allowed."""
        cause = f"{without_secrets(url)}: reading it is not allowed (HTTP {status})"
        return DeniedError(printable(f"{cause}. {self.login}."))

    def _pause(self, url: str, seconds: float) -> None:
        """Waits before another try. One of the threads that wait long says why."""
        if seconds >= _NOTICEABLE_SECONDS and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + seconds
            logs.log(f"{without_secrets(url)}: the server asks for a pause of {seconds:.0f} s.")
        time.sleep(seconds)


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status behind an exception of any client library, if there is one."""
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # gcsfs's 403.
        return 403
    if isinstance(error, FileExistsError) or type(error).__name__ == "FileExpired":
        return 412
    holders = [
        (error, "status"),
        (getattr(error, "response", None), "status_code"),
        (error, "code"),
    ]
    statuses = (getattr(holder, field, None) for holder, field in holders)
    return next((status for status in statuses if isinstance(status, int)), None)


def asked_wait(status: int | None, headers: Mapping[str, str]) -> float:
    """Returns the seconds after which a busy server asks to be tried again, or 0.

    >>> asked_wait(503, {"Retry-After": "2"}), asked_wait(429, {"RateLimit": '"api";r=0;t=55'})
    (2.0, 55.0)
    """
    if status not in _BUSY:
        return 0
    after = headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]*\.?[0-9]+", after):
        return float(after)
    date = email.utils.parsedate_tz(after)
    if date:
        return max(0, email.utils.mktime_tz(date) - time.time())
    reset = re.search(r"\br=0; *t=([0-9]+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0


def require_count(received: int, wanted: int) -> None:
    """Raises an error that is worth a retry, unless a response had as many bytes as it should."""
    if received != wanted:
        raise ConnectionError(f"the server sent {received:,} bytes, not {wanted:,}")


def changed(url: str) -> AccessError:
    """Makes the error for a file that was replaced or deleted after it was opened."""
    message = f"{without_secrets(url)}: it changed while it was being read. Open it again."
    return AccessError(printable(message))


class RemotePath(Location):
    """A path on a server. It keeps its listing and preloaded bytes, to repeat no request."""

    remote = True

    def __init__(self, path: str, client: Client, entry_type: EntryType | None = None) -> None:
        super().__init__(path)
        self._client, self._entry_type = client, entry_type
        self._entries: dict[str, EntryType] | None = None
        self._contents: bytes | None = None
        self._children: dict[str, Self] = {}  # Kept, so that each is listed only once.

    @property
    def name(self) -> str:
        return self._client.split(self.address)[1]

    @property
    def if_missing(self) -> str:
        return self._client.if_missing(self.address)

    @functools.cached_property
    def parent(self) -> Self:
        return type(self)(self._client.split(self.address)[0], self._client)

    def __truediv__(self, name: str) -> Self:
        if name not in self._children:
            url, entry_type = self._client.join(self.address, name), (self._entries or {}).get(name)
            self._children[name] = type(self)(url, self._client, entry_type)
        return self._children[name]

    def entry_type(self) -> EntryType | None:
        try:
            self._entry_type = self._entry_type or self._call(self._client.entry_type)
        except MissingPathError:
            return None
        return self._entry_type

    def entries(self) -> dict[str, EntryType]:
        if self._entries is None:
            self._entries = self._call(self._client.entries)
        return self._entries

    def open(self) -> Blob:
        return self._call(self._client.open)

    def preload(self, names: Iterable[str]) -> None:
        present = [
            functools.reduce(operator.truediv, name.split("/"), self)
            for name in names
            if name.partition("/")[0] in self.entries()
        ]
        unread = [file for file in present if file._contents is None]
        for file, contents in concurrently(RemotePath.read_bytes, unread, remote=bool(unread)):
            with contextlib.suppress(ParamtreeError):  # Its reader will meet the error again.
                file._contents, file._entry_type = contents(), "file"

    def read_bytes(self) -> bytes:
        if self._contents is not None:
            return self._contents
        with contextlib.closing(self._call(self._client.open_small)) as blob:
            return blob.read_all()

    def _call(self, method: Callable[[str], T]) -> T:
        return self._client.call(self.address, lambda: method(self.address))
