"""Assembles a report: its headline, its lines and tables, then its figures."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from importlib import resources

from paramtree._core.units import percent, scaled
from paramtree._rendering.blocks import Bars, Block, Curves, Figure, HeatMap, Line, Outline
from paramtree._rendering.html import curves, heat_map, outline, prose
from paramtree._rendering.html.markup import bar, text, weight


def page(blocks: Sequence[Block], figures: Sequence[Figure]) -> str:
    """Draws a whole page, whose policy lets nothing load or run but its own style and script."""
    style, script = _asset("page.css") + _style(), _script()
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    title = next((prose.title(block) for block in blocks if isinstance(block, Line)), "paramtree")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{text(title)}</title><style>{style}</style></head>\n"
        f"<body>{_report(blocks, figures, script)}</body></html>\n"
    )


def fragment(blocks: Sequence[Block], figures: Sequence[Figure]) -> str:
    """Draws a report as a notebook's output, whose style and script affect nothing else."""
    report = _report(blocks, figures, _script())
    return f"<style>{_style()}</style>{report}"


@functools.cache
def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _style() -> str:
    return _asset("report.css") + _asset("figures.css")


def _script() -> str:
    names = ("tree.js", "columns.js", "outline.js", "charts.js", "report.js")
    return "(() => {\n" + "\n".join(map(_asset, names)) + "})();"


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _report(blocks: Sequence[Block], figures: Sequence[Figure], script: str) -> str:
    tree = next((figure for figure in figures if isinstance(figure, Outline)), Outline("", (), ()))
    nodes = {node.name for node in tree.nodes}
    parts = [*prose.draw(blocks, tree.legend, nodes), *filter(None, map(_figure, figures))]
    parts.append(f"<script>{script}</script>")
    # The other classes stop a notebook from typesetting a name's dollar signs as mathematics.
    return '<div class="paramtree tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def _figure(figure: Figure) -> str:
    match figure:
        case Outline():
            body = outline.draw(figure)
        case HeatMap():
            body = heat_map.draw(figure)
        case Curves():
            body = curves.draw(figure)
        case Bars():
            body = _bars(figure)
    title = f'<div class="pt-title" role="heading" aria-level="2"><b>{text(figure.title)}</b></div>'
    return f'<div class="pt-figure">{title}{body}</div>' if body else ""


def _bars(bars: Bars) -> str:
    weights = [weight(value) for value in bars.values.values()]
    largest, total = max(weights, default=0), sum(weights)
    rows = "".join(
        f"<tr><td class=pt-first><div>{text(name)}</div></td><td>{bar(size, largest)}</td>"
        f'<td class="pt-number">{text(scaled(size, bars.unit) if size else f"{value:g}")}</td>'
        f'<td class="pt-number pt-quiet">{percent(size, total)}</td></tr>'
        for (name, value), size in zip(bars.values.items(), weights, strict=True)
    )
    return f'<div class="pt-wide"><table class="pt-bars">{rows}</table></div>' if rows else ""
