"""Escapes a report's strings for HTML, and draws the pieces that several figures share."""

import html
import json
import math
import re
from typing import Any

from paramtree._core.errors import printable

SIGN_CLASSES = {"": "", "-": "pt-removed", "+": "pt-added", "~": "pt-changed"}
_IN_ATTRIBUTE = {ord(character): f"\\u{ord(character):04x}" for character in "'&<>"}


def text(raw: str) -> str:
    r"""Escapes text for HTML, into ASCII, which survives being saved in any encoding.

    >>> print(text("<b>\x00\xe9"))
    &lt;b&gt;\x00&#233;
    """
    return html.escape(printable(raw)).encode("ascii", "xmlcharrefreplace").decode()


def breakable(name: str) -> str:
    """Escapes a name, and lets a browser wrap it after each separator."""
    return "<wbr>".join(map(text, re.split(r"(?<=[/._])(?=.)", name)))


def payload(value: Any) -> str:
    r"""Writes an attribute that hands JSON to a script. Its strings must be `printable`.

    >>> print(payload(["</script>"]))
    data-json='["\u003c/script\u003e"]'
    """
    encoded = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return f"data-json='{encoded.translate(_IN_ATTRIBUTE)}'"


def weight(value: float) -> float:
    """Returns a number if it is positive and finite, and so has a bar, or else 0."""
    return float(value) if 0 < value < math.inf else 0.0


def bar(part: float, whole: float) -> str:
    fill = f'<rect width="{part / whole if whole else 0:.2%}" height="8"/>'
    return f'<svg class="pt-bar" width="120" height="8">{fill}</svg>'
