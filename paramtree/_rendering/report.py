"""What all reports share: text, JSON and HTML views of the same frozen data."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from paramtree._rendering.blocks import Block, Figure
from paramtree._rendering.text import to_text


class Report(abc.ABC):
    """The base of every result: it prints as text, and gives JSON and a web page.

    Subclasses are frozen dataclasses with `repr=False`, so a prompt shows the text.
    """

    _WIDTH: ClassVar[int | None] = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as strict JSON, in which a number that is not finite is None."""
        return dict(plain(self))

    @abc.abstractmethod
    def _blocks(self) -> Sequence[Block]:
        """Lays out the lines and tables. The first line is the headline."""

    def _page_blocks(self) -> Sequence[Block]:
        """Lays out the lines and tables for a page, if it has more room for them."""
        return self._blocks()

    def _figures(self) -> Sequence[Figure]:
        """Returns the figures, which only a page shows."""
        return ()

    def to_html(self) -> str:
        """Returns a whole web page, which needs no network."""
        from paramtree._rendering import html

        return html.page(self._page_blocks(), self._figures())

    def _repr_html_(self) -> str:
        from paramtree._rendering import html

        return html.fragment(self._page_blocks(), self._figures())

    def __repr__(self) -> str:
        return to_text(self._blocks(), width=self._WIDTH)


def plain(value: Any) -> Any:
    """Turns records, tuples and numbers into strict JSON, without private fields.

    A dataclass or a named tuple becomes an object, and any other tuple a list.

    >>> plain({"shape": (2, 3), "mean": float("nan")})
    {'shape': [2, 3], 'mean': None}
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if hasattr(value, "_asdict"):
        return {key: plain(item) for key, item in value._asdict().items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {key: plain(item) for key, item in vars(value).items() if not key.startswith("_")}
    return str(value)
