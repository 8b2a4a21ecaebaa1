"""Hides the secrets in URLs, so that they can be shown."""

import os
import re

_SCHEME = r"[A-Za-z][\w+.-]+://|https?:/"  # Path() drops one of the two slashes.
_LOGIN = r"[^/?]*@|[\w.~-]+:(?![0-9]+[/?])[^@]*@"  # A password may have a slash; a port is none.
_HARMLESS = ("download", "raw", "dl", "alt", "generation", "versionId")
"""The parameters whose values are shown. Servers give their tokens too many names to list those."""


def without_secrets(path: str | os.PathLike[str]) -> str:
    """Returns a path as it may be shown: a URL loses its login and the values in its query.

    >>> without_secrets("https://ann:hunter2@host/w.npz?download=true&Signature=abc")
    'https://***@host/w.npz?download=true&Signature=***'
    """
    text = os.fspath(path)
    if not (url := re.fullmatch(rf"(?s)({_SCHEME})({_LOGIN})?(.*)", text)):
        return text
    scheme, login, rest = url.groups()
    if scheme.lower() not in ("gs://", "gcs://", "s3://", "file://"):  # There, `?` is a character.
        rest = re.sub(r"(?s)(?<=[?#]).+", lambda query: _masked(query[0]), rest)
    return scheme + ("***@" if login else "") + rest


def _masked(query: str) -> str:
    def mask(parameter: str) -> str:
        name, _, value = parameter.partition("=")
        if name in _HARMLESS and "#" not in value:
            return parameter
        return f"{name}=***" if value.strip("=") else "***"

    return "&".join(map(mask, query.split("&")))
