"""What a report is made of. All strings are plain text; each renderer escapes them its own way.

Lines and tables appear in every view. Figures appear only in HTML.

Text is kept to a screen, but a page holds the whole report, since its reader may have nothing else.
So a `Line` or a `Row` that abbreviates something carries that thing as `full`, which text ignores.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Sign = Literal["", "-", "+", "~"]
"""Only on the left, only on the right, or different."""

Style = Literal["", "heading", "error", "warning", "code", "source", "-", "+"]
"""`code` is to paste. `source` is code to read, as are `-` and `+`, the two sides of a diff."""

CODE_STYLES = ("code", "source", "-", "+")


class Line(NamedTuple):
    """A sentence, or a line of code, which text never wraps."""

    text: str = ""
    style: Style = ""
    full: str = ""
    """What `text` abbreviates, in any number of lines. On a page, a sentence opens to show it, and
    code is replaced by it."""
    link: str = ""
    """The name of an outline's node, which a page then leads to from here."""


class Row(NamedTuple):
    """A row of a table."""

    cells: Sequence[str]
    sign: Sign = ""
    full: Sequence["Row"] = ()
    """The rows that this one stands for, as "and 13 more" does. On a page it opens to show them."""
    link: str = ""
    """The name of an outline's node to lead to. By default it is the first cell, if that is one."""


class Table(NamedTuple):
    """Rows whose first cell is a name. `align` has a `<` or a `>` for each column."""

    align: str
    rows: Sequence[Row]
    header: Sequence[str] = ()
    text_only: bool = False
    """Left out of HTML, where a figure shows the same rows."""
    spare: Sequence[int] = ()
    """Columns that follow from the others, to leave out in this order if a row would wrap."""
    indent: bool = False
    """Whether to leave the margin for signs though no row has one."""


class Histogram(NamedTuple):
    """Counts of the finite values, in equal bins from their minimum to their maximum."""

    low: float
    high: float
    counts: Sequence[int]
    total: int = 0
    """How many finite values there are, if the counts may be those of a sample."""


class Cell(NamedTuple):
    """Text to show, and the number to sort it by."""

    text: str
    value: float | None = None


class OutlineNode(NamedTuple):
    """A row of an outline."""

    name: str
    cells: Sequence[Cell]
    weight: float
    sign: Sign = ""
    histogram: Histogram | None = None
    status: str = ""
    """A word such as "renamed". The page has a filter for each."""
    other_names: Sequence[str] = ()
    """What a search finds it by, besides its name."""
    is_total: bool = False
    """Whether it only sums up the nodes below it. A search counts those, and they give its sign."""


class Outline(NamedTuple):
    """Names as a collapsible tree, with search, sorting and a bar for each weight.

    A subtree that has no node of its own weighs the sum of its children. If all weights are 0,
    there are no bars and no shares.
    """

    title: str
    header: Sequence[str]
    """A title for each of a node's cells."""
    nodes: Sequence[OutlineNode]
    weight_column: str = "size"
    """The title of the column that shows the weights. It is added if the header lacks it."""
    unit: str = ""
    """What the weights count, such as `B`."""
    legend: Mapping[Sign, str] = {}
    """What each sign means, here and in the report's tables."""


Heat = float | str | None
"""A number to shade, a few words that say why there is none, or None if there is no such leaf."""


class HeatMap(NamedTuple):
    """A grid of leaves, shaded on one scale. Each cell leads to its leaf in the outline."""

    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: Sequence[Sequence[Heat]]
    leaves: Sequence[Sequence[str]] = ()
    """The name behind each value."""
    others: Mapping[str, Heat] = {}
    """The leaves that have no place in the grid, by name."""


class Curves(NamedTuple):
    """A chart with a line for each series. None leaves a gap at that step."""

    title: str
    steps: Sequence[int]
    series: Mapping[str, Sequence[float | None]]
    axis: str = "step"
    """What the steps count."""
    names: Sequence[str] = ()
    """A name for each step, if they have any. Its points lead to that node of the outline."""
    crosses: str = "NaN or Inf"
    """What the values that are not finite mean."""
    total: str | None = None
    """The series that sums up the others. It has the text's colour, and leaves them theirs."""


class Bars(NamedTuple):
    """A chart with a bar for each value, and its share of their sum."""

    title: str
    values: Mapping[str, float]
    unit: str = ""


Block = Line | Table
Figure = Outline | HeatMap | Curves | Bars
