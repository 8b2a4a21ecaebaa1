"""Follows the weights through the steps of a run."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping

from paramtree._core.errors import FormatError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import check_depth
from paramtree._core.names.patterns import Patterns, check_and_compile_patterns, matching, select
from paramtree._formats.open_path import open_path
from paramtree._history.leaf_states import Step, read_step
from paramtree._history.report import History
from paramtree._history.steps import as_run, chosen_steps, deleted_steps, title_of
from paramtree._history.timeline import Timeline
from paramtree._sources import Path


def history(
    run_dir: Path | Iterable[Path],
    *,
    depth: int | None = None,
    only: Patterns | None = None,
    steps: str | Container[int] | None = None,
    all_rows: bool = False,
) -> History:
    """Reports a run's first NaN, its spikes, what did not train, and how each module moved.

    Args:
        run_dir: The directory that holds the steps, or a list of checkpoints' paths. Those are
            numbered by the number in which they differ, or else from 0 in the order given.
        depth: How many keys of a name make a module. By default a leaf's module is the numbered
            block that it is in, or else its parent.
        only: Patterns for the leaves to follow.
        steps: The steps to read: a `range`, a list, or text such as `"100..500"` or `"100.."`,
            which includes both ends.
        all_rows: Whether the text has every module at every step, and every name in its lists.

    >>> import numpy as np
    >>> import paramtree as pt
    >>> for step in (1, 2):
    ...     pt.save(f"run/step_{step}.npz", {"body": np.ones(4), "head": np.full(4, step)})
    >>> history("run").frozen
    ['body']
    """
    check_depth(depth)
    run = as_run(run_dir)
    paths = chosen_steps(run, steps)
    errors: dict[int, FormatError] = {}
    timeline, names = Timeline(depth), set[str]()
    for step, bare in _walk(paths, only, errors):
        timeline.add(step, bare)
        names.update(step.leaves)
    # Only now is a manager likely to have finished deleting what it had begun to.
    deleted = deleted_steps(run, {step: paths[step] for step in errors})
    modules, sound = timeline.modules(), {*deleted, *timeline.steps}
    return History(
        path=title_of(run),
        steps=timeline.steps,
        modules=modules,
        frozen=timeline.frozen(),
        first_nonfinite=timeline.first_nonfinite(),
        damaged={step: str(error) for step, error in errors.items() if step not in sound},
        _names=list(names),
        spikes=timeline.spikes(modules),
        only_decayed=timeline.only_decayed(),
        idle_layers=timeline.idle_layers(),
        deleted=deleted,
        _frozen_until_broken=timeline.frozen_until_broken(),
        _all_rows=all_rows,
    )


def _walk(
    paths: Mapping[int, str], only: Patterns | None, errors: dict[int, FormatError]
) -> Iterator[tuple[Step, BareNames]]:
    """Yields each readable step, with two open at a time, and puts the others in `errors`."""
    patterns = check_and_compile_patterns("(?s).*" if only is None else only)
    step: Step | None = None
    seen: set[str] = set()
    with contextlib.ExitStack() as previous:
        for number, path in paths.items():
            with contextlib.ExitStack() as current:
                try:
                    checkpoint = current.enter_context(open_path(path, listed=True))
                    chosen = matching(patterns, checkpoint)
                    leaves = {name: leaf for name, leaf in checkpoint.items() if name in chosen}
                    step = _read(number, leaves, step, errors)
                except FormatError as error:
                    errors[number] = error
                    continue
                previous.close()
                previous.push(current.pop_all())
            seen.update(checkpoint)
            yield step, checkpoint.bare
    if step is None:
        raise next(iter(errors.values()))
    select(seen, patterns)  # A pattern must match in some step.


def _read(
    number: int, leaves: Mapping[str, Leaf], before: Step | None, errors: dict[int, FormatError]
) -> Step:
    """Reads a step. If it fails only beside the step before, the error is put down to that one."""
    try:
        return read_step(number, leaves, before)
    except FormatError as error:
        if before is None:
            raise
        alone = read_step(number, leaves, None)
        errors[before.number] = error
        return alone
