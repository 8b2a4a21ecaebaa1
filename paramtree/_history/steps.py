"""Chooses and numbers the checkpoints that a history follows."""

import os
import re
from collections.abc import Collection, Container, Iterable, Sequence

from paramtree._core.errors import FormatError, MissingPathError, UsageError
from paramtree._core.names.names import NUMBER
from paramtree._formats.open_path import list_steps, open_path
from paramtree._sources import Path, is_path
from paramtree._storage.urls import without_secrets

Run = str | list[str]
"""A run's directory, or the paths of its checkpoints."""


def as_run(given: Path | Iterable[Path]) -> Run:
    """Checks that `given` is a path, or several that all exist."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    paths = list(given) if isinstance(given, Iterable) and not isinstance(given, dict) else []
    if not paths or not all(map(is_path, paths)):
        raise UsageError("A history needs a run's directory, or a list of checkpoints' paths.")
    for path in paths:
        if missing := _missing(path):
            raise missing
    return [os.fspath(path) for path in paths]


def title_of(run: Run) -> str:
    """Names a run for its report."""
    ends = [run] if isinstance(run, str) else dict.fromkeys([run[0], run[-1]])
    return " ... ".join(map(without_secrets, ends))


def chosen_steps(run: Run, wanted: str | Container[int] | None) -> dict[int, str]:
    """Returns the paths of the `wanted` steps, by step and in order."""
    wanted = _parse_range(wanted) if isinstance(wanted, str) else wanted
    if not isinstance(wanted, Container | None):
        raise UsageError(
            f"`steps` is a range, a list of steps or text like '1..9', not {wanted!r}."
        )
    found = dict(list_steps(run)) if isinstance(run, str) else _numbered(run)
    chosen = {step: path for step, path in found.items() if wanted is None or step in wanted}
    absent = []
    if isinstance(wanted, Collection) and not isinstance(wanted, range):  # That only has bounds.
        absent = [str(step) for step in wanted if step not in found]
    if chosen and not absent:
        return chosen
    lacking = f"no step {', '.join(absent[:5])}" if chosen else "none of those steps"
    raise UsageError(
        f"{title_of(run)} has {lacking}", f"Its steps go from {min(found)} to {max(found)}"
    )


def deleted_steps(run: Run, steps: dict[int, str]) -> list[int]:
    """Finds which of some steps are no longer there."""
    if not isinstance(run, str):
        return [step for step, path in steps.items() if _missing(path)]
    try:
        left = dict(list_steps(run)) if steps else {}
    except FormatError:  # The whole run is gone.
        left = {}
    return [step for step in steps if step not in left]


def _missing(path: Path) -> MissingPathError | None:
    try:
        open_path(path, listed=True).close()
    except FormatError as error:
        return error if isinstance(error, MissingPathError) else None
    return None


def _parse_range(text: str) -> range:
    ends = re.fullmatch(r"([0-9]*)\.\.([0-9]*)|([0-9]+)", text)
    if not ends:
        raise UsageError(f"{text!r} is not a range of steps", "Write 100..500, 100.. or ..500")
    return range(int(ends[1] or ends[3] or 0), int(ends[2] or ends[3] or 2**63) + 1)


def _numbered(paths: Sequence[str]) -> dict[int, str]:
    """Numbers paths by the last number in them that tells them apart, or else from 0 as given.

    >>> _numbered(["v2/1000/w.npz", "v2/200/w.npz"]), _numbered(["base.npz", "tuned_3.npz"])
    ({200: 'v2/200/w.npz', 1000: 'v2/1000/w.npz'}, {0: 'base.npz', 1: 'tuned_3.npz'})
    """
    split = [NUMBER.split(without_secrets(path)) for path in paths]
    for slot in reversed(range(1, min(map(len, split)), 2)):
        steps = {int(parts[slot]): path for parts, path in zip(split, paths, strict=True)}
        if len(steps) == len(paths) > 1 and len({parts[slot - 1] for parts in split}) == 1:
            return dict(sorted(steps.items()))
    return dict(enumerate(paths))
