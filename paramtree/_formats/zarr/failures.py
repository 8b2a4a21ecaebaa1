"""Turns TensorStore's errors into ours."""

import contextlib
import re
from collections.abc import Iterator

from paramtree._core.errors import (
    AccessError,
    FormatError,
    MissingPathError,
    ParamtreeError,
    printable,
)

WHOLE_FOLDER = "Copy the whole directory again, or use another step"
_DENIED = ("PERMISSION_DENIED", "UNAUTHENTICATED")
_FAILED = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "RESOURCE_EXHAUSTED")


@contextlib.contextmanager
def translating_errors(folder: str, what: str) -> Iterator[None]:
    """Translates the errors in its block. `what` names the part of `folder` that is being read."""
    try:
        yield
    except MissingPathError:
        raise _lost_file(folder, what) from None
    except (ValueError, IndexError, OverflowError, RuntimeError) as error:
        raise _failure(error, folder, what) from None


def _failure(error: Exception, folder: str, what: str) -> ParamtreeError:
    """Tells damage from failed access by the status code in the text of TensorStore's error."""
    text = re.sub(r"(?s) \[(source locations|tensorstore_spec|\w+=).*", "", str(error))
    code, last = text.partition(":")[0], text.rpartition(": ")[2][:200]
    if code in _DENIED:
        fix = "Check your permissions and credentials"
        return AccessError(printable(f"{folder}: reading {what} is not allowed. {fix}."))
    if code in _FAILED:
        return AccessError(printable(f"{folder}: reading {what} failed ({last}). Try again."))
    if code == "NOT_FOUND":
        return _lost_file(folder, what)
    cause = f"the data of {what} is truncated, damaged or missing ({last})"
    return FormatError(folder, cause, WHOLE_FOLDER)


def _lost_file(folder: str, what: str) -> FormatError:
    return FormatError(folder, f"a chunk or a data file of {what} is missing", WHOLE_FOLDER)
