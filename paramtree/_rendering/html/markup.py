"""The only ways for a report's strings into HTML, and the pieces that several views draw."""

import html
import json
import math
import re
from typing import Any

from paramtree._core.errors import printable

SIGN_CLASSES = {"": "", "-": "pt-removed", "+": "pt-added", "~": "pt-changed"}
_IN_ATTRIBUTE = {ord(character): f"\\u{ord(character):04x}" for character in "'&<>"}


def text(raw: str) -> str:
    r"""Escaped, and in ASCII, which survives being saved in any encoding.

    >>> print(text("<b>\x00\xe9"))
    &lt;b&gt;\x00&#233;
    """
    return html.escape(printable(raw)).encode("ascii", "xmlcharrefreplace").decode()


def breakable(name: str) -> str:
    """A name as `text`, which a browser may wrap after each separator."""
    return "<wbr>".join(map(text, re.split(r"(?<=[/._])(?=.)", name)))


def payload(value: Any) -> str:
    r"""An attribute that hands JSON to a script. Its strings must already be `printable`.

    >>> print(payload(["</script>"]))
    data-json='["\u003c/script\u003e"]'
    """
    encoded = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return f"data-json='{encoded.translate(_IN_ATTRIBUTE)}'"


def weight(value: float) -> float:
    """What a bar can show of a number."""
    return float(value) if 0 < value < math.inf else 0.0


def bar(part: float, whole: float) -> str:
    fill = f'<rect width="{part / whole if whole else 0:.2%}" height="8"/>'
    return f'<svg class="pt-bar" width="120" height="8">{fill}</svg>'
