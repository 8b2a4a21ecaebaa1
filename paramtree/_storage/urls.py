"""Hides the secrets in URLs, so that they can be shown."""

import os
import re

_SCHEME = r"[A-Za-z][\w+.-]+://|https?:/"  # Path() drops one of the two slashes.
_LOGIN = r"[^/?]*@|[\w.~-]+:(?![0-9]+[/?])[^@]*@"  # A password may have a slash; a port is none.
_PLAIN = re.compile(
    r"(?![a-f]+[0-9]{3})[A-Z]?[a-z]{0,15}[0-9]{0,10}k?|([A-Z][a-z]{2,11}){1,3}[A-Z]{0,2}[0-9]?"
    r"|[A-Z]{1,4}[0-9]{0,3}|[0-9]{1,4}(x[0-9]{1,2})?[A-Za-z]|CHECKPOINT|METADATA"
)
"""What a name has between its dashes: `imagenet21k`, `00001`, `SmolLM2`, `VL` or `8x7B`."""
_UNPRONOUNCEABLE = re.compile(r"[b-df-hj-np-tv-xz]{5}", re.IGNORECASE)
_SHORTEST_TOKEN = 6
_HARMLESS = ("download", "raw", "dl", "alt", "generation", "versionId")
"""The parameters whose values are shown. Servers give their tokens too many names to list those."""


def without_secrets(path: str | os.PathLike[str]) -> str:
    """Returns a path as it may be shown: a URL loses its login, its query's values and its tokens.

    >>> without_secrets("https://ann:hunter2@host/w.npz?download=true&Signature=abc")
    'https://***@host/w.npz?download=true&Signature=***'
    >>> without_secrets("https://host/s/k3Jx9QzT7mWv2Lp/Qwen2.5-7B/w.npz")
    'https://host/s/***/Qwen2.5-7B/w.npz'
    """
    text = os.fspath(path)
    url = re.fullmatch(rf"(?s)({_SCHEME})({_LOGIN})?(.*)", text)
    if not url:
        return text
    scheme, login, rest = url.groups()
    if scheme.lower() not in ("gs://", "gcs://", "s3://", "file://"):  # There, `?` is a character.
        rest = re.sub(r"(?s)(?<=[?#]).+", lambda query: _masked(query[0]), rest)
    if scheme.lower().startswith("http"):
        host, slash, rest = rest.partition("/")
        rest = host + slash + re.sub(r"[\w%+~-]+", _masked_word, rest)
    return scheme + ("***@" if login else "") + rest


def _masked_word(word: re.Match[str]) -> str:
    """Shows a part of a path only if it is made of words and numbers. Any other may be a token."""
    text = word[0]
    pieces = re.split("[-_+~]|%20|%3D", text)
    is_plain = all(_PLAIN.fullmatch(x) and not _UNPRONOUNCEABLE.search(x) for x in pieces)
    return text if is_plain or len(text) < _SHORTEST_TOKEN else "***"


def _masked(query: str) -> str:
    def mask(parameter: str) -> str:
        name, _, value = parameter.partition("=")
        if name in _HARMLESS and "#" not in value:
            return parameter
        return f"{name}=***" if value.strip("=") else "***"

    return "&".join(map(mask, query.split("&")))
