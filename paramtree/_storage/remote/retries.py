"""Reads a server's verdict out of the exceptions of the client libraries."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping

BUSY = (429, 503)
LONGEST_WAIT_SECONDS = 300
"""The longest wait that a server may ask for. This is the length of the Hub's rate window."""


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status behind an exception of any client library, if there is one."""
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # gcsfs's 403.
        return 403
    if type(error).__name__ == "FileExpired":  # s3fs's 412.
        return 412
    holders = [
        (error, "status"),
        (getattr(error, "response", None), "status_code"),
        (error, "code"),
    ]
    statuses = (getattr(holder, field, None) for holder, field in holders)
    return next((status for status in statuses if isinstance(status, int)), None)


def headers_of(error: BaseException) -> Mapping[str, str]:
    """Returns the headers of the response behind an exception, if it kept them."""
    return getattr(getattr(error, "response", error), "headers", None) or {}


def asked_wait(status: int | None, headers: Mapping[str, str]) -> float:
    """Returns the seconds after which a busy server asks to be tried again, or 0.

    >>> asked_wait(503, {"Retry-After": "2"}), asked_wait(429, {"RateLimit": '"api";r=0;t=55'})
    (2.0, 55.0)
    """
    if status not in BUSY:
        return 0
    if re.fullmatch(r"[0-9.]*[0-9]", after := headers.get("Retry-After", "")):
        with contextlib.suppress(ValueError):
            return float(after)
    if date := email.utils.parsedate_tz(after):
        return max(0, email.utils.mktime_tz(date) - time.time())
    reset = re.search(r"\br=0; *t=([0-9]+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0
