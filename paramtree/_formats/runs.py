"""Finds the steps of a run (a directory of numbered checkpoints), and which are finished."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import FormatError, ParamtreeError
from paramtree._core.names import natural_order, quoted
from paramtree._formats import big_vision, huggingface, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import with_notes
from paramtree._formats.orbax import layout
from paramtree._formats.trees import with_origin
from paramtree._storage.location import EntryType, Location

_NUMBERED = r"(.*?)([0-9]{1,18})(?:-tmp)?((?:\.[a-z]+)*)"
# A number after any other word may be a size, a shard or a seed: resnet50, rank_0.
_SAYS_STEP = (
    r"(?i)^$|(checkpoint|ckpt|step|epoch|iter|iteration)[-_.=]?$"
    r"|^(model|params|weights|state|snapshot)[-_]$|\.(bv|npz)-$"
)


class Step(NamedTuple):
    """One numbered checkpoint of a run, which may be a file or a directory."""

    number: int
    location: Location
    entry_type: EntryType
    in_progress: bool
    """Whether its name, or the run's record of its last save, shows that it is not finished."""

    def is_finished(self, first: "Step") -> bool:
        """Whether this step was saved completely.

        `first` is the run's earliest step. If that has Orbax's commit file, this one needs a mark
        too.
        """
        if self.in_progress or self.entry_type == "file":
            return not self.in_progress
        marks = {layout.COMMITTED, layout.SAVE_METADATA} & self.location.entries().keys()
        if (
            not marks
            and first.entry_type == "directory"
            and layout.COMMITTED in first.location.entries()
        ):
            return False
        return layout.is_finished(self.location)

    def is_orbax_save(self) -> bool:
        """Whether Orbax saved this step. Its reader then reports by itself if it is unfinished."""
        return self.entry_type == "directory" and layout.is_save(self.location)


def find_steps(run: Location) -> list[Step]:
    """Lists the numbered checkpoints in a directory in order, whether finished or not."""
    series = {
        prefix: steps
        for prefix, steps in _series(run).items()
        if _is_run(prefix, steps[0].location, steps[0].entry_type)
    }
    if len(series) > 1:
        examples = natural_order(steps[-1].location.name for steps in series.values())
        cause = f"the directory holds several series of checkpoints, such as {quoted(examples)}"
        raise FormatError(run.path, cause, "Give the path of one checkpoint")
    return next(iter(series.values()), [])


def is_step(folder: Location) -> bool:
    """Whether a folder's name, with its contents, shows that it is a step of a run."""
    parsed = _parse(folder.name)
    return parsed is not None and _is_run(parsed[0], folder, "directory")


def step_and_siblings(folder: Location) -> tuple[Step | None, tuple[int, ...]]:
    """Returns the step that a folder is, if it is one, and the numbers of the run's other steps."""
    if not (parsed := _parse(folder.name)) or not is_step(folder):
        return None, ()
    prefix, step = parsed[0], Step(parsed[1], folder, "directory", False)
    series: list[Step] = []
    with contextlib.suppress(ParamtreeError):  # We may not be allowed to list the run.
        series = _series(folder.parent).get(prefix, [])
    others = {other.number for other in series if not other.in_progress} - {step.number}
    step = next((other for other in series if other.location.name == folder.name), step)
    return step, tuple(sorted(others))


def read_latest(
    run: Location, context: ReadContext, read_step: Callable[[Location, ReadContext], Checkpoint]
) -> Checkpoint:
    """Reads a run's latest finished step with `read_step`, and records its others in the origin."""
    steps = find_steps(run)
    finished: list[Step] = []
    unfinished: list[Step] = []
    for step in reversed(steps):
        # Looking into each step of a long run on a server would cost a request apiece.
        assumed = finished and not context.tolerant and not step.in_progress
        (finished if assumed or step.is_finished(steps[0]) else unfinished).append(step)
    latest = (finished or unfinished)[0]
    if not finished and not (context.tolerant and latest.is_orbax_save()):
        raise unreadable.unfinished(latest.location.path)
    interrupted = [step.location for step in unfinished if step is not latest]
    if "checkpoint_tmp" in run.entries():  # Flax's own saver leaves this.
        interrupted.append(run / "checkpoint_tmp")
    for location in interrupted:
        context.note_unfinished(location.path, "warning" if finished else "error")
    checkpoint = read_step(latest.location, context)
    origin, numbered = checkpoint.origin, {step.location.name for step in steps}
    unnumbered = [name for name in huggingface.weight_files(run) if name not in numbered]
    noted = {"unfinished": sorted(location.name for location in interrupted)} if interrupted else {}
    return with_origin(
        with_notes(checkpoint, noted),
        path=run.path,
        step=latest.number,
        other_steps=tuple(sorted({step.number for step in finished} - {latest.number})),
        other_items=(*origin.other_items, *unnumbered),
    )


def _series(run: Location) -> dict[str, list[Step]]:
    """Groups a directory's numbered entries by the text before the number, each group in order."""
    entries, series = run.entries(), defaultdict(list)
    last = {
        pointer.name.removesuffix("LAST"): big_vision.parse_pointer(pointer)[1]
        for pointer in big_vision.pointers(run)
    }
    for name, entry_type in entries.items():
        if parsed := _parse(name):
            prefix, number = parsed
            ahead = number > last[prefix] if prefix in last else name.endswith("-tmp")
            series[prefix].append(
                Step(number, run / name, entry_type, ahead or layout.is_temporary(name))
            )
    for steps in series.values():  # Of two files of one step, the preferred format comes last.
        steps.sort(key=lambda step: (step.number, -huggingface.preference(step.location.name)))
    return series


def _parse(name: str) -> tuple[str, int] | None:
    """Splits a name into its prefix and step number, or returns None if it cannot be a step."""
    match = re.fullmatch(_NUMBERED, layout.final_name(name)) if len(name) < 256 else None
    if not match or name[0] == "." or (match[3] and not huggingface.is_weights(name)):
        return None
    return re.sub(r"epoch[-_=]?[0-9]+", "epoch", match[1]), int(match[2])


def _is_run(prefix: str, first: Location, entry_type: EntryType) -> bool:
    """Whether the numbers after `prefix` are steps, judging by the prefix and the first entry."""
    if re.search(_SAYS_STEP, prefix):
        return True
    if not prefix.endswith("_") or entry_type == "file":
        return False
    entries = first.entries()  # Orbax takes any prefix, and puts items in its steps.
    return "default" in entries or (
        layout.SAVE_METADATA in entries and layout.TREE_METADATA not in entries
    )
