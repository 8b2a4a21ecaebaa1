"""Pairs the leaves of two checkpoints from metadata alone. Merge, diff and convert share it."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from paramtree._core.errors import MismatchError, printable
from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint
from paramtree._core.leaves.leaf import Leaf, UntypedLeaf
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.names.patterns import as_regexes, compile_pattern, matching, no_match
from paramtree._core.units import plural
from paramtree._numerics.arithmetic import cast, is_computed
from paramtree._numerics.casts import is_coarser, unrounded, widened, widest_float
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.resizing import Resized, resize
from paramtree._rules.basic.rules import Rename, Resize, Rule
from paramtree._rules.rewriting import Entry, Failure, Rewriting, renamed

_MOST_PROBLEMS = 3
_KERNELS = ("kernel", "/w")


@dataclasses.dataclass(frozen=True)
class Alignment:
    """A checkpoint's leaves after the rules and a model's leaves, under the names they share."""

    given: Mapping[str, Entry]
    failed: Mapping[str, Failure]
    """The leaves that a rule could not make. They are not in `given`."""
    wanted: Mapping[str, Leaf]
    bare: BareNames
    """Each of these names as rules see it, without the `/value` of a box."""
    dropped: Sequence[str]
    resized: Mapping[str, tuple[Resize, Resized]]
    problems: Sequence[str]
    """What is wrong with the rules, whatever the caller would excuse."""

    @functools.cached_property
    def made(self) -> dict[str, Leaf]:
        """The leaves of `given`."""
        return {name: entry.leaf for name, entry in self.given.items()}

    @functools.cached_property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """The stored names behind each name that is given or failed."""
        return {name: x.stored for part in (self.given, self.failed) for name, x in part.items()}

    def checked_leaves(self) -> dict[str, Leaf]:
        """Returns `made` for a caller that excuses nothing: any problem or failure raises."""
        if problems := [*self.problems, *self.failures(self.failed)]:
            raise MismatchError("\n".join(map(printable, first_problems(problems))))
        return self.made

    def with_ties(self, ties: Mapping[str, str]) -> Self:
        """Renames a shared leaf that is stored only under an extra name to its main name."""
        found = self.sources if ties else {}
        extras = {main: name for name, main in ties.items() if name in found and main not in found}
        moves = {name: main for main, name in extras.items()}
        return dataclasses.replace(
            self, given=renamed(self.given, moves), failed=renamed(self.failed, moves)
        )

    def failures(self, names: Iterable[str]) -> list[str]:
        """Says why rules could not make some of these leaves, in one sentence for each rule."""
        by_rule: dict[str, list[str]] = {}
        for name in natural_order(name for name in names if name in self.failed):
            by_rule.setdefault(repr(self.failed[name].rule), []).append(name)
        return [
            f"{rule} cannot make {quoted(failed, 1)}: {self.failed[failed[0]].reason}."
            for rule, failed in by_rule.items()
        ]


def first_problems(problems: Sequence[str]) -> list[str]:
    """Shortens a list of problems to its first few and a count of the rest."""
    more = len(problems) - _MOST_PROBLEMS
    if more <= 0:
        return list(problems)
    return [*problems[:_MOST_PROBLEMS], f"And {plural(more, 'more problem')}."]


def align(
    source: Checkpoint,
    model: Checkpoint | None,
    rules: Sequence[Rule],
    *,
    may_differ: Sequence[re.Pattern[str]] = (),
    precision: str | None = None,
) -> Alignment:
    """Applies rules to `source`, and lines the result up with `model` if there is one.

    `may_differ` matches the model's leaves whose shapes need not agree. `precision` is the float
    dtype that the result will be cast to, so that no rule rounds to a narrower one before that.
    """
    model = Checkpoint({}, source.origin) if model is None else model
    our_bare, their_bare = _boxes(source, model), _boxes(model, source)
    wanted = renamed(model.leaves, their_bare)
    resizes = [rule for rule in rules if isinstance(rule, Resize)]
    if source.origin.format == "equinox" and wanted and len(resizes) == len(rules):
        free = [*may_differ, *as_regexes([rule.pattern for rule in resizes], wanted, model)]
        given, problems = _in_order(source.leaves, wanted, matching(free, wanted))
    else:
        items = source.leaves.items()
        given, problems = {our_bare.get(n, n): Entry(leaf, (n,)) for n, leaf in items}, []
    stored = given

    def rewrite(precision: str | None) -> tuple[Rewriting, dict[str, Entry]]:
        entries = dict(stored)
        if precision and source.origin.combined:
            entries = {name: x._replace(leaf=unrounded(x.leaf)) for name, x in stored.items()}
        metadata, trees = source.origin.metadata, (source, model)
        state = Rewriting(wanted, entries, precision=precision, metadata=metadata, trees=trees)
        return state, _with_old_names(state.run(rules), wanted, rules)

    rewriting, given = rewrite(precision)
    # What was rounded to less than the model's dtype is computed again, without that rounding.
    coarse = _too_coarse(given, wanted) if rules or source.origin.combined else {}
    if coarse and precision is None:
        exact = rewrite(widest_float(coarse.values()))[1]
        for name in coarse.keys() & exact.keys():
            given[name] = exact[name]._replace(leaf=cast(exact[name].leaf, coarse[name], name))
    for name, entry in given.items():  # NumPy's files do not say which float8 they hold.
        if type(entry.leaf) is UntypedLeaf and name in wanted:
            given[name] = entry._replace(leaf=entry.leaf.typed_like(wanted[name]))
    resized = _resize(given, rewriting, resizes)
    if rules:
        _refuse_square_weights(given, rewriting, source.bare)
    # Rules never see a box, but reports show it where both sides do, and in a model's own names.
    shown = BareNames()
    if their_bare and (our_bare or model.origin.format == IN_MEMORY):
        shown.update({bare: name for name, bare in our_bare.items() if bare not in wanted})
        shown.update(their_bare.inverse())
    return Alignment(
        given=renamed(given, shown),
        failed=renamed(rewriting.failed, shown),
        wanted=renamed(wanted, shown),
        bare=shown.inverse(),
        dropped=list(dict.fromkeys(rewriting.dropped)),
        resized=renamed(resized, shown),
        problems=[*problems, *rewriting.problems],
    )


def _with_old_names(
    given: dict[str, Entry], wanted: Mapping[str, Leaf], rules: Sequence[Rule]
) -> dict[str, Entry]:
    """Corrects the names that an inverted `Rename` has changed, but the original had left alone.

    `model.lm_head.weight` becomes the wanted `lm_head.weight`, if the original renames give both
    the same name.
    """
    originals = [x.undoes for x in reversed(rules) if isinstance(x, Rename) and x.undoes]
    if not originals:
        return given

    def as_loaded(name: str) -> str:
        for rule in originals:
            match = compile_pattern(rule.pattern).fullmatch(name)
            name = match.expand(rule.replacement) if match else name
        return name

    lacking = {as_loaded(name): name for name in wanted if name not in given}
    old = {name: lacking.pop(as_loaded(name), name) for name in given if name not in wanted}
    return dict(renamed(given, old))


def _too_coarse(given: Mapping[str, Entry], wanted: Mapping[str, Leaf]) -> dict[str, str]:
    """Gives the model's dtype for each computed leaf that has fewer digits."""
    return {
        name: like.dtype_name
        for name, like in wanted.items()
        if name in given
        and is_coarser(given[name].leaf.dtype_name, like.dtype_name)
        and is_computed(given[name].leaf)
    }


def _boxes(ours: Checkpoint, theirs: Checkpoint) -> BareNames:
    """Returns our boxes, except any that the other side shows to be a leaf named `value`."""
    return BareNames({n: b for n, b in ours.bare.items() if n not in theirs or n in theirs.bare})


def _in_order(
    stored: Mapping[str, Leaf], wanted: Mapping[str, Leaf], may_differ: set[str]
) -> tuple[dict[str, Entry], list[str]]:
    """Gives an Equinox file's nameless leaves the model's names, if every shape agrees."""
    order = natural_order(stored)
    pairs = list(zip(order, wanted, strict=False))
    odd = [(a, b) for a, b in pairs if stored[a].shape != wanted[b].shape and b not in may_differ]
    same = len(stored) == len(wanted)
    if same and not odd:
        return {name: Entry(stored[at], (at,)) for at, name in pairs}, []
    given = {name: Entry(leaf, (name,)) for name, leaf in stored.items()}
    if all(name.isdecimal() for name in wanted):  # Another such file, so positions are names.
        return given, []
    cause = f"it has {plural(len(stored), 'leaf')} for {len(wanted):,}"
    for at, name in odd[:1]:
        cause = f"leaf {at} is {stored[at].shape} where {quoted([name])} is {wanted[name].shape}"
    return given, [
        f"An Equinox file has no names, so every shape must match in order, but {cause}. "
        f"{'If only that layer is new, name it in dont_load. Otherwise load' if same else 'Load'} "
        "it into the model that saved it, then merge that into the new one."
    ]


def _resize(
    given: dict[str, Entry], rewriting: Rewriting, rules: Sequence[Resize]
) -> dict[str, tuple[Resize, Resized]]:
    """Applies `Resize` rules to `given`, last of all, since they go by the model's names."""
    wanted, failed = rewriting.wanted, rewriting.failed
    resized: dict[str, tuple[Resize, Resized]] = {}
    for rule in rules:
        pattern = rewriting.regex(rule, given | failed)
        shared = (given.keys() | failed.keys()) & wanted.keys()
        names = matching([pattern], shared)
        if not names and not rule.optional:
            why = no_match(pattern, shared) if wanted else "it needs the model's shapes, as `like`."
            rewriting.problems.append(f"{rule}: {why}")
        for name in natural_order(names - resized.keys() - failed.keys()):
            (leaf, stored, _), like = given[name], wanted[name]
            if leaf.shape == like.shape and rule.grid == rule.new_grid:
                continue
            try:
                computes = rule.mode == "grid" or rule.fill == "mean"
                leaf = widened(leaf, rewriting.precision or like.dtype_name) if computes else leaf
                fitted = resize(name, rule, leaf, like)
                given[name], resized[name] = Entry(fitted, stored, rule), (rule, fitted)
            except MisfitError as error:
                del given[name]
                failed[name] = Failure(f"from {leaf.shape} to {like.shape}, {error}", stored, rule)
    return resized


def _refuse_square_weights(given: dict[str, Entry], rewriting: Rewriting, bare: BareNames) -> None:
    """Fails the square weights that become kernels, or the reverse, with no stated layout.

    One of the two is usually the other's transpose, and no shape would reveal it.
    """
    for name, (leaf, stored, rule) in list(given.items()):
        if rule is None or len(leaf.shape) < 2 or not leaf.shape[-1] == leaf.shape[-2] > 1:
            continue
        old = bare[stored[0]]
        forth = old.endswith("weight") and name.endswith(_KERNELS)
        back = old.endswith(_KERNELS) and name.endswith("weight")
        fits = leaf.shape == rewriting.wanted.get(name, leaf).shape
        if (forth or back) and fits and name not in rewriting.laid_out:
            del given[name]
            reason = (
                f"{quoted([old])} is square, so no shape shows whether to transpose it. Give a Map "
                "the layout 'o n -> n o', as a linear layer needs, or 'n o -> n o' to keep it"
            )
            rewriting.failed[name] = Failure(reason, stored, rule)
