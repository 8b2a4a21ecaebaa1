"""Hides the secrets in URLs, so that they can be shown."""

import os
import re

_SCHEME = r"[A-Za-z][\w+.-]+://|https?:/"  # Path() drops one of the two slashes.
_LOGIN = r"[^/?]*@|[\w.~-]+:(?![0-9]+[/?])[^@]*@"  # A password may have a slash; a port is none.
_TOKEN = re.compile(
    r"(?i)[a-z0-9]{20}|(?=[a-z]*\d)(?=\d*[a-z])[a-z0-9]{15}|-[a-f0-9]{4}-[a-f0-9]{12}"
)
"""What a token in a path has, and a name has not: a long run without a break, or a UUID's end."""

_JOINT = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9]|[A-Z][a-z])|[0-9](?=[A-Za-z])")
_SHORTEST_TOKEN = 10
_FEWEST_JOINTS = 5  # `Mixtral-8x7B-Instruct-v0` has 4, and 22 random characters have about 11.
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
    """Hides a part of a path if it is long, or if letters, capitals and digits keep alternating."""
    text = word[0]
    joints = len(_JOINT.findall(text))
    is_random = len(text) >= _SHORTEST_TOKEN and joints >= min(_FEWEST_JOINTS, len(text) // 3)
    return "***" if is_random or _TOKEN.search(text) else text


def _masked(query: str) -> str:
    def mask(parameter: str) -> str:
        name, _, value = parameter.partition("=")
        if name in _HARMLESS and "#" not in value:
            return parameter
        return f"{name}=***" if value.strip("=") else "***"

    return "&".join(map(mask, query.split("&")))
