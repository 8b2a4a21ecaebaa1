"""Decides the fate of every leaf in a merge, from metadata alone."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.roles import optimizer_prefix, rng_names
from paramtree._core.names.names import natural_order, quoted, split_last
from paramtree._core.names.patterns import Patterns, matching, near_miss, no_match, select
from paramtree._merge.report import Dtypes, MergePlan, Shapes
from paramtree._numerics.arithmetic import is_wide_float
from paramtree._numerics.casts import widest_float
from paramtree._rules.alignment import Alignment, align
from paramtree._rules.basic.rules import Rule
from paramtree._rules.basic.shorthands import maps_of
from paramtree._rules.raw_codes import code_problems
from paramtree._trees.model_tree import OpenTree

_KERAS_TRAINING = ("optimizer/", "metrics/")
_STORED_SEED = "Has the stored seed, as the model is abstract (init_fn would keep its own)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """A checkpoint, the model that it should fit, and the user's options."""

    source: Checkpoint
    model: Checkpoint
    tree: OpenTree | None
    """The model, if it is in memory."""
    rules: Sequence[Rule] = ()
    dont_load: Sequence[re.Pattern[str]] = ()
    any_shape: Sequence[re.Pattern[str]] = ()
    match_dtype: bool = False
    can_init: bool = False
    """Whether abstract leaves can get values."""
    only: Patterns | None = None
    to_file: bool = False
    """Whether the result is written out, rather than placed where the model's arrays are."""
    resuming: bool = False
    """Whether a run goes on, and so must its RNG streams."""
    dtype: str | None = None
    """The float dtype that a file is written in."""

    @functools.cached_property
    def precision(self) -> str | None:
        """The widest float dtype that the results of the rules will be cast to."""
        if not (self.match_dtype and self.rules):
            return self.dtype
        return widest_float({leaf.dtype_name for leaf in self.model.leaves.values()})

    @functools.cached_property
    def not_arrays(self) -> set[str]:
        """The model's strings and functions."""
        if self.tree is None or len(self.tree.values) == len(self.model):
            return set()
        return self.tree.values.keys() - self.model.leaves.keys()

    @functools.cached_property
    def ties(self) -> dict[str, str]:
        """Each extra name of an array that the model shares, with its main name."""
        return self.tree.ties() if self.tree else {}


def plan_leaves(request: Request) -> tuple[MergePlan, Alignment]:
    """Sorts the leaves into loaded, kept, missing and so on. It suggests no fix."""
    alignment = align(
        request.source,
        request.model,
        request.rules,
        may_differ=[*request.dont_load, *request.any_shape],
        precision=request.precision,
    ).with_ties(request.ties)
    given, wanted, leaves = alignment.sources, alignment.wanted, alignment.made
    reasons, idle_patterns = _skip_reasons(request, alignment)
    slips, warnings = _unused_patterns(idle_patterns, reasons, alignment)
    any_shape = matching(request.any_shape, wanted)
    for pattern in request.any_shape:
        if not matching([pattern], wanted):  # Then every shape must fit, so nothing is lost.
            warnings.append(f"any_shape {no_match(pattern, wanted)}")
    loaded, missing, shapes = [], [], {}
    mismatched: list[str] = []
    for name in natural_order(wanted):
        if name in reasons:
            continue
        shape = leaves[name].shape if name in leaves else None
        if name not in given:
            missing.append(name)
        elif shape == wanted[name].shape:
            loaded.append(name)
        else:
            (loaded if name in any_shape and shape is not None else mismatched).append(name)
            shapes[name] = Shapes(wanted[name].shape, shape)
    resized = {name: how for name, how in alignment.resized.items() if name not in reasons}
    shapes |= {name: Shapes(wanted[name].shape, x.input.shape) for name, (_, x) in resized.items()}
    kept = natural_order(n for n in reasons if n in wanted or n in request.not_arrays)
    unexpected = natural_order(n for n in given if n not in wanted and n not in reasons)
    problems = [*alignment.problems, *slips, *alignment.failures([*mismatched, *unexpected])]
    problems += _doubtful(loaded, mismatched, alignment, request.match_dtype)
    problems += _codes_for_weights(request, loaded, alignment)
    needed = [] if request.to_file else kept
    if request.tree and not request.to_file:
        problems += _undivided(request.tree, any_shape)
    idle = needing_init(needed, resized, alignment)
    if idle and not request.can_init:
        problems.append(
            f"The model is abstract, so it has no init value for {quoted(idle)}. "
            "Pass init_fn, a function that returns the initialised model."
        )
    casts, notes = _dtypes(request, [] if request.to_file else loaded, leaves, wanted)
    rngs = rng_names(wanted, alignment.bare).intersection(loaded)
    notes |= dict.fromkeys(_reseeded_streams(request, alignment, rngs), _STORED_SEED)
    origin, every_leaf = request.source.origin, wanted
    if unexpected or reasons or alignment.dropped:
        every_leaf = {**request.source.leaves, **leaves, **wanted}
    plan = MergePlan(
        checkpoint="The checkpoint" if origin.format == IN_MEMORY else str(origin),
        loaded=loaded,
        kept=kept,
        missing=missing,
        mismatched=mismatched,
        unexpected=unexpected,
        skipped=natural_order(reasons.keys() - set(kept)),
        dropped=natural_order(alignment.dropped),
        sources=given,
        reasons=reasons,
        shapes=shapes,
        resized={name: rule.describe() for name, (rule, _) in resized.items()},
        casts=casts,
        problems=problems,
        warnings=warnings,
        _notes=notes,
        _leaf_shapes={name: leaf.shape for name, leaf in every_leaf.items()},
    )
    return plan, alignment


def _doubtful(
    loaded: Sequence[str], mismatched: Sequence[str], alignment: Alignment, match_dtype: bool
) -> list[str]:
    """Finds faults that the shapes alone would hide, or would blame on the wrong thing."""
    made, wanted = alignment.made, alignment.wanted
    turned = {}
    for name in filter(made.__contains__, mismatched):
        rule = alignment.given[name].rule
        if maps_of(rule) and sorted(made[name].shape) == sorted(wanted[name].shape):
            turned[repr(rule)] = name
    keys = [n for n in loaded if wanted[n].key_impl and made[n].dtype_name != "uint32"]
    problems = [
        f"{rule} gives the axes of {quoted([name])} in another order than the model has. "
        "Check its layout; 'o n -> n o' transposes."
        for rule, name in turned.items()
    ]
    if keys and not match_dtype:
        problems.append(f"{quoted(keys)} must be uint32 to be a PRNG key. Pass match_dtype=True.")
    return problems


def _codes_for_weights(request: Request, loaded: Sequence[str], alignment: Alignment) -> list[str]:
    """Finds the float leaves of the model that would get quantized codes, without their scales."""

    def is_float(name: str) -> bool:
        like = alignment.wanted[name]
        return dtypes.kind(like.dtype_name) == "float" if request.dtype else is_wide_float(like)

    results = alignment.given
    if len(loaded) < len(results):
        results = {name: results[name] for name in loaded}
    return code_problems(request.source, results, is_float)


def _undivided(model: OpenTree, any_shape: Collection[str]) -> list[str]:
    """Finds the model's abstract leaves whose own sharding does not divide their shape."""
    found: dict[str, list[str]] = {}
    for name, leaf in model.checkpoint.leaves.items():
        if leaf.abstract and name not in any_shape:
            placement = model.placement(name)
            if not placement.divides(leaf.shape):
                mesh, spec = dict(placement.sharding.mesh.shape), tuple(placement.sharding.spec)
                found.setdefault(f"{leaf.shape}, which P{spec} on {mesh}", []).append(name)
    return [
        f"The model gives {quoted(names)} the shape {how} does not divide. "
        "Shard another axis, or pad the leaf and load it with Resize."
        for how, names in found.items()
    ]


def needing_init(kept: Iterable[str], resized: Iterable[str], alignment: Alignment) -> list[str]:
    """Lists the abstract leaves whose init values the result needs."""
    wanted = alignment.wanted
    grown = [name for name in resized if alignment.resized[name][1].needs_init]
    return [name for name in [*kept, *grown] if name in wanted and wanted[name].abstract]


def _skip_reasons(
    request: Request, alignment: Alignment
) -> tuple[dict[str, str], list[re.Pattern[str]]]:
    """Says why each kept or skipped leaf need not load, and lists the idle `dont_load` patterns."""
    given, wanted, leaves = alignment.sources, alignment.wanted, alignment.made
    reasons = dict.fromkeys(request.source.strings, "it is text")
    reasons |= dict.fromkeys(request.not_arrays, "it is no array")
    reasons = {name: why for name, why in reasons.items() if name not in wanted}
    reasons |= {
        name: f"it is tied to {usual}" for name, usual in request.ties.items() if name in given
    }
    settings = request.tree.settings() if request.tree else set()
    reasons |= dict.fromkeys(settings - given.keys(), "it is a setting, not a weight")
    reasons |= _rng_reasons(request, alignment)
    if request.tree and request.tree.keras_model is not None:
        compiled = [x for x in given.keys() - wanted.keys() if x.startswith(_KERAS_TRAINING)]
        reasons |= dict.fromkeys(compiled, "a Keras model gets only its weights")
    if request.only is None and not request.dont_load:
        return reasons, []
    names, idle = given.keys() | wanted.keys() | reasons.keys() | request.ties.keys(), []
    if request.only is not None:
        chosen = select(names, request.only, request.source, request.model)
        reasons |= dict.fromkeys(names - chosen - request.ties.keys(), "`only` leaves it out")
    for pattern in request.dont_load:
        found = matching([pattern], names)
        if not found:
            idle.append(pattern)
        for name in {request.ties.get(name, name) for name in found} - reasons.keys():
            fitted = name in leaves and name in wanted and leaves[name].shape == wanted[name].shape
            reasons[name] = "dont_load says" + (", though it would have fitted" if fitted else "")
    return reasons, idle


def _rng_reasons(request: Request, alignment: Alignment) -> dict[str, str]:
    """Excuses the RNG state that only one side has, and the streams that keep the model's seed."""
    wanted, made, bare = alignment.wanted, alignment.made, alignment.bare
    ours = rng_names(wanted, bare)
    lacking = ours.difference(alignment.sources)
    extra = rng_names({name: made[name] for name in made if name not in wanted}, bare)
    if request.resuming and lacking and extra:  # The streams have moved, and need a rule.
        return {}
    reasons = dict.fromkeys(lacking | extra, "it is RNG state")
    streams = _reseeded_streams(request, alignment, ours - lacking)
    if request.can_init or not any(wanted[name].abstract for name in streams):
        reasons |= dict.fromkeys(streams, "the model has its own seed (resume continues a run's)")
    return reasons


def _reseeded_streams(request: Request, alignment: Alignment, rngs: set[str]) -> set[str]:
    """Picks the NNX streams among some RNG state, if weights alone load, and so a run starts."""
    bare, wanted = alignment.bare, alignment.wanted
    counts = {bare[name] for name in rngs if split_last(bare[name])[1] == "count"}
    streams = {name for name in rngs if f"{split_last(bare[name])[0]}count" in counts}
    if not streams or request.to_file or request.resuming or wanted.keys() <= streams:
        return set()
    progress = [name for name in wanted if optimizer_prefix(name) or split_last(name)[1] == "step"]
    return streams if matching(request.dont_load, progress) == set(progress) else set()


def _unused_patterns(
    patterns: Sequence[re.Pattern[str]], reasons: Collection[str], alignment: Alignment
) -> tuple[list[str], list[str]]:
    """Returns the problems and the warnings about `dont_load` patterns that match nothing.

    It is a problem if a pattern nearly matches a leaf that would load, or matches its old name.
    """
    problems, warnings = [], []
    for pattern in patterns:
        names = alignment.sources.keys() | alignment.wanted.keys()
        renamed = natural_order(
            name
            for name, stored in alignment.sources.items()
            if name not in reasons and matching([pattern], stored)
        )
        if renamed:
            problems.append(
                f"dont_load {quoted([pattern.pattern])} matches only stored names, and goes by "
                f"those after the rules. Name {quoted(renamed)}, or remove the pattern."
            )
        elif near_miss(pattern, names)[1].difference(reasons):
            problems.append(f"dont_load {no_match(pattern, names)} Correct it, or remove it.")
        else:
            warnings.append(f"dont_load {no_match(pattern, names)}")
    return problems, warnings


def _dtypes(
    request: Request, loaded: Sequence[str], leaves: Mapping[str, Leaf], wanted: Mapping[str, Leaf]
) -> tuple[dict[str, Dtypes], dict[str, str]]:
    """Finds the casts, and notes the leaves that keep a dtype other than the model's."""
    casts, notes = {}, {}
    for name in loaded:
        stored, like = leaves[name].dtype_name, wanted[name]
        if stored == like.dtype_name and not stored.endswith(("64", "128")):
            continue
        result = like.dtype_name if request.match_dtype else stored
        if request.tree:
            placement = request.tree.placement(name)
            if placement.is_number:
                continue
            result = placement.dtype(result)
        if result != stored:
            casts[name] = Dtypes(stored, result)
        elif result != like.dtype_name:
            notes[name] = (
                f"Left in {stored}, though the model has {like.dtype_name} (see match_dtype)"
            )
    return casts, notes
