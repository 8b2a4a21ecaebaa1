"""Errors and warnings. Each message gives the cause, then the fix."""

import os
from typing import Any


class ParamtreeError(Exception):
    """The base of every error that paramtree raises."""


class ParamtreeWarning(UserWarning):
    """Something that is allowed, but is often a mistake."""


class UsageError(ParamtreeError, ValueError):
    """An argument, a pattern, a rule or a tree that cannot be used as given.

    >>> print(UsageError("`depth` is 0", "Give 1 or more"))
    `depth` is 0. Give 1 or more.
    """

    def __init__(self, cause: str, fix: str = "") -> None:
        """Keeps the cause and the fix apart. Without a `fix`, `cause` is the whole message."""
        self.cause, self.fix = cause, fix
        super().__init__(_sentences(cause, fix) if fix else cause)


class UnknownNameError(ParamtreeError, KeyError):
    """A name that is neither a leaf nor a subtree."""

    __str__ = Exception.__str__  # KeyError would print the message as a repr.


class MissingPackageError(ParamtreeError, ImportError):
    """An optional package that this file or model needs."""


class AccessError(ParamtreeError, OSError):
    """The disk or the server refused or failed; the checkpoint itself may be sound."""


class OverwriteError(ParamtreeError, FileExistsError):
    """The destination exists, and replacing it was not asked for."""


class FormatError(ParamtreeError):
    """A file that is damaged, or is not a checkpoint.

    >>> print(FormatError("w.npz", "the file is empty", "Download it again"))
    w.npz: the file is empty. Download it again.
    """

    def __init__(self, path: str | os.PathLike[str], cause: str, fix: str) -> None:
        self.path, self.cause, self.fix = os.fspath(path), cause, fix
        super().__init__(printable(f"{self.path}: {_sentences(cause, fix)}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cause, self.fix)


class MissingPathError(FormatError, FileNotFoundError):
    """The path that the user gave does not exist."""


class MismatchError(ParamtreeError, ValueError):
    """A checkpoint does not fit a model. `plan` has the full lists of names."""

    def __init__(self, message: str, plan: Any = None) -> None:
        super().__init__(message)
        self.plan = plan


class NotSameError(ParamtreeError, AssertionError):
    """`assert_same` found a difference. `report` is the `Diff`."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def _sentences(cause: str, fix: str) -> str:
    return f"{cause}. {fix}{'' if fix.endswith('?') else '.'}"


def printable(text: str) -> str:
    r"""Spells out control characters, so that text from a file cannot drive a terminal.

    >>> print(printable("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
