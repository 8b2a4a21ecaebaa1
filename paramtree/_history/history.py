"""Follows the weights through the steps of a run."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BareNames, bare_names
from paramtree._core.names.names import check_depth
from paramtree._core.names.patterns import Patterns, as_regexes, listed, matching, select
from paramtree._diff.texts import StoredText, TextChange, compare_texts
from paramtree._formats.open_path import open_path
from paramtree._history.leaf_states import MeasuredStep, read_step
from paramtree._history.report import History
from paramtree._history.steps import as_run, chosen_steps, deleted_steps, title_of
from paramtree._history.timeline import Divergence, Timeline
from paramtree._sources import Path

_Other = tuple[Mapping[str, Leaf], list[TextChange]]
"""The other run's leaves at a step, and the stored text that differs there."""


class _Errors(NamedTuple):
    """Why steps could not be read, in the run and in the one that it is compared with."""

    run: dict[int, FormatError]
    other: dict[int, FormatError]


def history(
    run_dir: Path | Iterable[Path],
    *,
    against: Path | Iterable[Path] | None = None,
    depth: int | None = None,
    only: Patterns | None = None,
    steps: str | Container[int] | None = None,
    all_rows: bool = False,
) -> History:
    """Reports a run's first NaN, its spikes, what did not train, and how each module moved.

    Args:
        run_dir: The directory that holds the steps, or a list of checkpoints' paths. Those are
            numbered by the number in which they differ, or else from 0 in the order given.
        against: Another run. The report then also has the first step at which the two differ, and
            how the gap grows. Only the steps that both have are read.
        depth: How many keys of a name make a module. By default a leaf's module is the numbered
            block that it is in, or else its parent.
        only: Patterns for the leaves to follow.
        steps: The steps to read: a `range`, a list, or text such as `"100..500"` or `"100.."`,
            which includes both ends.
        all_rows: Whether the text has every module at every step, and every name in its lists.

    >>> import numpy as np
    >>> import paramtree as pt
    >>> for step in (1, 2):
    ...     pt.save(f"run/step_{step}.npz", {"body": np.ones(4), "head": np.full(4, step / 2)})
    ...     pt.save(f"rerun/step_{step}.npz", {"body": np.ones(4), "head": np.full(4, 0.5)})
    >>> history("run").frozen
    ['body']
    >>> history("run", against="rerun").first_difference
    FirstDifference(step=2, leaves=['head'], metadata={})
    """
    check_depth(depth)
    patterns = ["(?s).*"] if only is None else listed(only)
    run, other = as_run(run_dir), None if against is None else as_run(against)
    paths, other_paths, unshared = chosen_steps(run, steps), {}, []
    if other is not None:
        other_paths = chosen_steps(other, steps)
        unshared = sorted(paths.keys() ^ other_paths.keys())
        paths = _shared_steps(paths, other_paths, title_of(run), title_of(other))
    errors, timeline, divergence = _Errors({}, {}), Timeline(depth), Divergence()
    names, seen = set[str](), set[str]()
    for step, bare, other_step in _walk(paths, other_paths, patterns, errors, seen):
        timeline.add(step, bare)
        names.update(step.leaves)
        if other_step:
            divergence.add(step, *other_step, timeline)
    if not timeline.steps:
        raise next(iter(errors.run.values()))
    if other is not None and errors.other.keys() >= set(timeline.steps):
        raise next(iter(errors.other.values()))
    select(seen, patterns)  # A pattern must match in some step.
    # Only now is a manager likely to have finished deleting what it had begun to.
    deleted = deleted_steps(run, {step: paths[step] for step in errors.run})
    modules, sound = timeline.modules(), {*deleted, *timeline.steps}
    comparison = None
    if other is not None:
        damaged = {step: str(error) for step, error in errors.other.items()}
        comparison = divergence.comparison(title_of(other), timeline.steps, unshared, damaged)
    return History(
        path=title_of(run),
        steps=timeline.steps,
        modules=modules,
        frozen=timeline.frozen(),
        first_nonfinite=timeline.first_nonfinite(),
        damaged={step: str(error) for step, error in errors.run.items() if step not in sound},
        _names=list(names),
        spikes=timeline.spikes(modules),
        only_decayed=timeline.only_decayed(),
        idle_layers=timeline.idle_layers(),
        deleted=deleted,
        first_difference=divergence.first_difference(),
        against=comparison,
        _frozen_until_broken=timeline.frozen_until_broken(),
        _uncounted=timeline.uncounted,
        _all_rows=all_rows,
    )


def _shared_steps(
    paths: Mapping[int, str], other_paths: Mapping[int, str], title: str, other_title: str
) -> dict[int, str]:
    shared = {step: path for step, path in paths.items() if step in other_paths}
    if not shared:
        raise UsageError(
            f"{title} has steps {min(paths)} to {max(paths)}, and {other_title} has "
            f"{min(other_paths)} to {max(other_paths)}, with none in common",
            "To compare two different steps, use diff",
        )
    return shared


def _walk(
    paths: Mapping[int, str],
    other_paths: Mapping[int, str],
    patterns: Patterns,
    errors: _Errors,
    seen: set[str],
) -> Iterator[tuple[MeasuredStep, BareNames, _Other | None]]:
    """Yields each readable step, with its bare names and the other run's step, if that is sound.

    A step stays open until the next has been compared with it. `seen` collects all the names.
    """
    step: MeasuredStep | None = None
    with contextlib.ExitStack() as previous:
        for number, path in paths.items():
            with contextlib.ExitStack() as current:
                other: Mapping[str, Leaf] = {}
                texts = []
                try:
                    if number in other_paths:
                        other = current.enter_context(open_path(other_paths[number], listed=True))
                        texts.append(StoredText(other))
                except FormatError as error:
                    errors.other[number], other = error, {}
                try:
                    checkpoint = current.enter_context(open_path(path, listed=True))
                    if texts:
                        texts.insert(0, StoredText(checkpoint))
                        other = _named_like(checkpoint, other)
                    names = {*checkpoint, *other}.union(*(side.fields for side in texts))
                    seen.update(names)
                    chosen = matching(as_regexes(patterns, names), names)
                    leaves, others = (
                        {name: leaf for name, leaf in side.items() if name in chosen}
                        for side in (checkpoint, other)
                    )
                    step = _read(number, leaves, step, others, errors)
                except FormatError as error:
                    errors.run[number] = error
                    continue
                previous.close()
                previous.push(current.pop_all())
            if texts and number not in errors.other:
                yield step, checkpoint.bare, (others, compare_texts(texts[0], texts[1], chosen))
            else:
                yield step, checkpoint.bare, None


def _named_like(checkpoint: Checkpoint, other: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Puts Flax's boxes on another run's names, or takes them off, as this run has them."""
    boxed, bare = checkpoint.bare.inverse(), bare_names(other)
    return {name if name in checkpoint else boxed[bare[name]]: x for name, x in other.items()}


def _read(
    number: int,
    leaves: Mapping[str, Leaf],
    before: MeasuredStep | None,
    others: Mapping[str, Leaf],
    errors: _Errors,
) -> MeasuredStep:
    """Reads a step. If it fails only beside the step before or the other run's, that is blamed."""
    try:
        return read_step(number, leaves, before, others)
    except FormatError as error:
        if before is not None:
            step = _read(number, leaves, None, others, errors)
            if others and number in errors.other:  # That may have been the only cause.
                return _read(number, leaves, before, {}, errors)
            errors.run[before.number] = error
            return step
        if not others:
            raise
        step = read_step(number, leaves, None, {})
        errors.other[number] = error
        return step
