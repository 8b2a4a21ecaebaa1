"""The rules that users write. Each is checked when it is made, and prints as its own source."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal

from paramtree._core.errors import UsageError, printable
from paramtree._core.names.patterns import AllBut, Filter, Pattern, compile_pattern
from paramtree._rules.basic import layouts, templates
from paramtree._rules.basic.arguments import check_pattern, choose, expect, number, pair


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """The base class of all rules. One that matches nothing is an error, unless `optional`."""

    optional: bool = dataclasses.field(default=False, kw_only=True)

    _POSITIONAL: ClassVar[tuple[str, ...]] = (
        *("pattern", "replacement", "source", "target", "layout", "mode"),
        *("sources", "targets", "function", "indices"),
    )

    def __post_init__(self) -> None:
        try:
            for field in dataclasses.fields(self):
                if field.type is bool:
                    expect(getattr(self, field.name), bool, field.name, "true or false")
            self._check()
        except UsageError as error:
            cause, fix = printable(f"{self}: {error.cause.rstrip('.')}"), printable(error.fix)
            raise UsageError(cause, fix or "Correct it") from None

    def _check(self) -> None:
        raise NotImplementedError

    def _set(self, **fields: Any) -> None:
        """Replaces arguments by their checked forms, while the rule is being made."""
        self.__dict__.update(fields)

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments that differ from their defaults."""
        fields = sorted(dataclasses.fields(self), key=lambda x: (x.type is bool, x.kw_only))
        given = ((field, getattr(self, field.name)) for field in fields)
        return {
            field.name: _pattern_text(value)
            for field, value in given
            if hasattr(value, "shape") or value != field.default  # An array has no truth value.
        }

    def __repr__(self) -> str:
        words = [
            _literal(value) if key in self._POSITIONAL else f"{key}={_literal(value)}"
            for key, value in self.arguments().items()
        ]
        return f"{type(self).__name__}({', '.join(words)})"


def _pattern_text(value: Any) -> Any:
    """Turns a compiled pattern into text that includes its flags. Other values pass."""
    if not isinstance(value, re.Pattern):
        return value
    added = value.flags & ~re.compile(value.pattern).flags
    flags = "".join(letter for letter in "aimsx" if added & re.RegexFlag[letter.upper()])
    return f"(?{flags}){value.pattern}" if flags else value.pattern


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return getattr(value, "__name__", None) or repr(value)
    return python_string(value)


def python_string(text: str) -> str:
    r"""Writes text as a Python string literal, raw if that reads better.

    >>> print(python_string(r"a\.b"), python_string("a/b"))
    r"a\.b" "a/b"
    """
    if not text.isprintable() or '"' in text or text.endswith("\\"):
        return repr(text)
    return f'r"{text}"' if "\\" in text else json.dumps(text, ensure_ascii=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Rename(Rule):
    r"""Renames the leaves whose whole name matches a regex, as `re.sub` would.

    >>> Rename(r"encoder/(.*)", r"\1")
    Rename("encoder/(.*)", r"\1")
    """

    pattern: Pattern
    replacement: str

    undoes: ClassVar["Rename | None"] = None
    """The rule that `invert_rules` made this one from."""

    def _check(self) -> None:
        pattern = compile_pattern(self.pattern)
        expect(self.replacement, str, "replacement", "a string")
        if re.search(r"[\x01-\x09]", self.replacement):
            raise UsageError("the replacement has a control character", r'Write r"\1", not "\1"')
        try:
            pattern.sub(self.replacement, "")
        except (re.error, IndexError) as error:
            raise UsageError(f"the replacement does not fit the pattern: {error}") from None


@dataclasses.dataclass(frozen=True, repr=False)
class Drop(Rule):
    """Discards the stored leaves whose whole name matches a regex.

    >>> Drop(".*/lora_[ab]")
    Drop(".*/lora_[ab]")
    """

    pattern: Pattern | Filter | AllBut

    def _check(self) -> None:
        check_pattern(self.pattern)


@dataclasses.dataclass(frozen=True, repr=False)
class Map(Rule):
    """Makes the model's `target` from the stored `source`, rearranged by `layout`.

    The names are templates: `{i}` matches a number, `{t:a,b}` or `{i:1..12}` one of some words, and
    `{*}` any text. A slot in only one name is an axis of the array on the other side, so one rule
    stacks, unstacks, fuses or splits. `layout` is an einops pattern, or a function of a NumPy
    array. `sizes` gives the lengths of axes that the shapes leave open. `flip` names the axes of
    the layout to reverse, such as `"h w"` or `"..."`. The result is `scale * x + offset`.
    With `tied`, an earlier map may have made the target, and the two must then give equal values.

    >>> Map("h.{i}.fc.weight", "blocks/fc/kernel", "o n -> i n o")
    Map("h.{i}.fc.weight", "blocks/fc/kernel", "o n -> i n o")
    """

    source: str
    target: str
    layout: str | Callable[[Any], Any] | None = None
    sizes: Mapping[str, int] | None = dataclasses.field(default=None, hash=False)
    scale: float = 1
    offset: float = 0
    flip: str | None = dataclasses.field(default=None, kw_only=True)
    tied: bool = dataclasses.field(default=False, kw_only=True)

    def _check(self) -> None:
        self._set(scale=number(self.scale, "scale"), offset=number(self.offset, "offset"))
        expect(self.flip, str | None, "flip", "axes of the layout, such as 'h w'")
        expect(self.source, str, "source", "a name")
        expect(self.target, str, "target", "a name")
        expect(self.sizes, Mapping | None, "sizes", "a mapping from axes to lengths")
        if not callable(self.layout):
            expect(self.layout, str | None, "layout", "an einops pattern or a function")
        axes = [axis for group in self.full_layout.left for axis in group]
        for axis in (self.flip or "").split():
            if callable(self.layout):
                raise UsageError("`flip` needs an einops layout", "Flip in the function")
            choose(axis, [x.replace(layouts.REST, "...") for x in axes], "axis of the layout")
        for axis, length in (self.sizes or {}).items():
            choose(axis, axes, "axis of the layout")
            if not hasattr(length, "__index__") or isinstance(length, bool) or length < 1:
                raise UsageError(f"the size of '{axis}' must be a positive integer, not {length!r}")

    @functools.cached_property
    def names(self) -> tuple[templates.Template, templates.Template]:
        """The parsed templates of the source and the target."""
        return templates.parse_pair(self.source, self.target)

    @functools.cached_property
    def lone_slots(self) -> tuple[list[str], list[str]]:
        """The slots that only the source has, and those that only the target has."""
        source, target = (template.slots for template in self.names)
        return [s for s in source if s not in target], [s for s in target if s not in source]

    @functools.cached_property
    def full_layout(self) -> layouts.Layout:
        """The layout from stacked sources to stacked targets. By default, slots lead."""
        stacked, split = self.lone_slots
        default = f"{' '.join(split)} ... -> {' '.join(stacked)} ..."
        pattern = self.layout if isinstance(self.layout, str) else default
        return layouts.parse(pattern).with_slots(stacked, split)


@dataclasses.dataclass(frozen=True, repr=False)
class Resize(Rule):
    """Fits the matching leaves to the model's shape.

    `"overlap"` copies what fits. The rest stays at init, or with `fill="mean"` gets the mean of the
    stored rows. `"grid"` resamples position embeddings by `method`: `"bicubic"` or `"bilinear"` as
    PyTorch does, or `"zoom"` as big_vision does. `prefix` counts the tokens before the grid, and
    `grid` and `new_grid` are (height, width); square grids need none of the three.

    >>> Resize("pos", "grid", prefix=1)
    Resize("pos", "grid", prefix=1)
    """

    pattern: Pattern | Filter | AllBut
    mode: Literal["overlap", "grid"]
    prefix: int | None = None
    method: Literal["bicubic", "bilinear", "zoom"] = "bicubic"
    _: dataclasses.KW_ONLY
    grid: tuple[int, int] | None = None
    new_grid: tuple[int, int] | None = None
    fill: Literal["init", "mean"] = "init"

    def _check(self) -> None:
        check_pattern(self.pattern)
        choose(self.mode, ("overlap", "grid"), "mode")
        choose(self.method, ("bicubic", "bilinear", "zoom"), "method")
        choose(self.fill, ("init", "mean"), "fill")
        foreign = ["fill"] if self.mode == "grid" else ["prefix", "method", "grid", "new_grid"]
        misplaced = self.arguments().keys() & foreign
        if misplaced:
            raise UsageError(f"`{min(misplaced)}` has no meaning for '{self.mode}'", "Leave it out")
        if self.prefix is not None and (type(self.prefix) is not int or self.prefix < 0):
            raise UsageError("`prefix` must be a number of tokens")
        self._set(grid=pair(self.grid, "grid", "(height, width)"))
        self._set(new_grid=pair(self.new_grid, "new_grid", "(height, width)"))

    def describe(self) -> str:
        """Says how the rule resizes, to follow "Resized by"."""
        if self.mode == "grid":
            return f"{self.method} resampling of the grid"
        rest = "the mean" if self.fill == "mean" else "init"
        return f"copying the overlap, with {rest} elsewhere"


def check_rules(rules: Rule | Iterable[Any] | None) -> list[Rule]:
    """Flattens one rule, or nested lists of them, into a list. Refuses anything else."""
    if rules is None or isinstance(rules, Rule):
        return [rules] if rules else []
    if isinstance(rules, str | bytes | Mapping) or not isinstance(rules, Iterable):
        raise UsageError(
            f"{rules!r} is no rule. Pass a list of rules such as Rename, Drop and Map, "
            "or read_rules(path) for a file."
        )
    return [rule for item in rules for rule in check_rules(item)]
