"""Follows the weights through the steps of a run."""

import contextlib
from collections.abc import Container, Iterable, Mapping

from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import bare_names
from paramtree._core.names.names import check_depth
from paramtree._core.names.patterns import AllBut, Patterns, as_regexes, listed, matching, select
from paramtree._diff.texts import StoredText, compare_texts
from paramtree._formats.open_path import open_path
from paramtree._history.leaf_states import MeasuredStep, read_step
from paramtree._history.report import History
from paramtree._history.steps import as_run, chosen_steps, deleted_steps, title_of
from paramtree._history.timeline import Divergence, Timeline
from paramtree._sources import Path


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
    reader = _Reader(patterns, depth)
    reader.read(paths, other_paths)
    timeline, divergence = reader.timeline, reader.divergence
    if not timeline.steps:
        raise next(iter(reader.errors.values()))
    if reader.other_errors.keys() >= set(timeline.steps):
        raise next(iter(reader.other_errors.values()))
    select(reader.seen, patterns)  # A pattern must match in some step.
    # Only now is a manager likely to have finished deleting what it had begun to.
    deleted = deleted_steps(run, {step: paths[step] for step in reader.errors})
    modules, sound = timeline.modules(), {*deleted, *timeline.steps}
    comparison = None
    if other is not None:
        damaged = {step: str(error) for step, error in reader.other_errors.items()}
        comparison = divergence.comparison(title_of(other), unshared, damaged)
    return History(
        path=title_of(run),
        steps=timeline.steps,
        modules=modules,
        frozen=timeline.frozen(),
        first_nonfinite=timeline.first_nonfinite(),
        damaged={step: str(error) for step, error in reader.errors.items() if step not in sound},
        _names=list(timeline.shapes),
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


class _Reader:
    """Reads a run's steps in order, each beside the step before and the other run's."""

    def __init__(self, patterns: Patterns, depth: int | None) -> None:
        self.timeline = Timeline(depth)
        self.divergence = Divergence(self.timeline)
        self.errors: dict[int, FormatError] = {}
        self.other_errors: dict[int, FormatError] = {}
        """Why steps could not be read, in the run and in the one that it is compared with."""
        self.seen: set[str] = set()
        """The names in all steps, before the patterns choose among them."""
        self._patterns = patterns
        self._latest: MeasuredStep | None = None

    def read(self, paths: Mapping[int, str], other_paths: Mapping[int, str]) -> None:
        """Takes in each readable step. It stays open until the next has been compared with it."""
        with contextlib.ExitStack() as previous:
            for number, path in paths.items():
                with contextlib.ExitStack() as files:
                    try:
                        self._add(number, path, other_paths.get(number), files)
                    except FormatError as error:
                        self.errors[number] = error
                        continue
                    previous.close()
                    previous.push(files.pop_all())

    def _add(
        self, number: int, path: str, other_path: str | None, files: contextlib.ExitStack
    ) -> None:
        other: Mapping[str, Leaf] = {}
        their_text = None
        try:
            if other_path is not None:
                other = files.enter_context(open_path(other_path, listed=True))
                their_text = StoredText(other)
        except FormatError as error:
            self.other_errors[number], other = error, {}
        checkpoint = files.enter_context(open_path(path, listed=True))
        names = set(checkpoint)
        if their_text:
            our_text, other = StoredText(checkpoint), _named_like(checkpoint, other)
            names.update(other, our_text.fields, their_text.fields)
        self.seen |= names
        chosen = _chosen(self._patterns, names)
        leaves = {name: leaf for name, leaf in checkpoint.items() if name in chosen}
        others = {name: leaf for name, leaf in other.items() if name in chosen}
        step = self._latest = self._measure(number, leaves, self._latest, others)
        self.timeline.add(step, checkpoint.bare)
        if their_text and number not in self.other_errors:
            self.divergence.add(step, others, compare_texts(our_text, their_text, chosen))

    def _measure(
        self,
        number: int,
        leaves: Mapping[str, Leaf],
        before: MeasuredStep | None,
        others: Mapping[str, Leaf],
    ) -> MeasuredStep:
        """Measures a step. If that fails only beside another step, the other one is blamed."""
        try:
            return read_step(number, leaves, before, others)
        except FormatError as error:
            if before is not None:
                step = self._measure(number, leaves, None, others)
                if others and number in self.other_errors:  # That may have been the only cause.
                    return self._measure(number, leaves, before, {})
                self.errors[before.number] = error
                return step
            if not others:
                raise
            step = read_step(number, leaves, None, {})
            self.other_errors[number] = error
            return step


def _chosen(patterns: Patterns, names: set[str]) -> set[str]:
    """Matches patterns in one step, which may lack what they name, also inside `all_but`."""
    found: set[str] = set()
    for pattern in listed(patterns):
        if isinstance(pattern, AllBut):
            found |= names - _chosen(pattern.patterns, names)
        else:
            found |= matching(as_regexes(pattern, names), names)
    return found


def _named_like(checkpoint: Checkpoint, other: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Puts Flax's boxes on another run's names, or takes them off, as this run has them."""
    boxed, bare = checkpoint.bare.inverse(), bare_names(other)
    return {name if name in checkpoint else boxed[bare[name]]: x for name, x in other.items()}
