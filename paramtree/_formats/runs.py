"""Finds the steps of a run (a directory of numbered checkpoints), and which are finished."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import natural_order, quoted
from paramtree._formats import big_vision, file_names, table, unreadable
from paramtree._formats.context import ReadContext, beside_the_path
from paramtree._formats.metadata import read_json, with_notes, with_origin, with_unread
from paramtree._formats.orbax import layout
from paramtree._storage.location import EntryType, Location

_NUMBERED = r"(.*?)([0-9]{1,18})(?:-tmp)?((?:\.[a-z][a-z0-9]*)*)"
# A number after any other word may be a size, a shard or a seed: resnet50, rank_0.
_SAYS_STEP = r"(?i)(step|epoch|iter|iteration)[-_.=]?$|\.(bv|npz)-$"
_MAY_BE_STEP = r"(?i)^$|(checkpoint|ckpt)[-_.=]?$|^(model|params|weights|state|snapshot)[-_]$"
_SAYS_NO_STEP = r"(?i)(seed|rank|shard|part|fold|run|trial|layer|block|expert|member)s?[-_]$"
_MAY_BE_RANK = r"(model|params|weights|state)[-_]0"
_EPOCH = r"epoch[-_=]?([0-9]{1,18})"
_RANKS = [list(range(count)) for count in (2, 4, 8, 16, 32, 64)]
JOIN_SHARDS = "If all of them are there, join them with paramtree.overlay"


class RunStep(NamedTuple):
    """One numbered checkpoint of a run, which may be a file or a directory."""

    number: int
    location: Location
    entry_type: EntryType
    in_progress: bool
    """Whether its name, or the run's record of its last save, shows that it is not finished."""

    def is_finished(self) -> bool:
        """Whether nothing shows that this step is still being written, or was interrupted."""
        if self.in_progress or self.entry_type == "file":
            return not self.in_progress
        ends = {layout.COMMITTED, layout.SAVE_METADATA, "trainer_state.json"}
        if ends.isdisjoint(self.location.entries()) and _awaits_weights(self.location):
            return False
        return layout.is_finished(self.location)

    def is_orbax_save(self) -> bool:
        """Whether Orbax saved this step. Its reader then reports by itself if it is unfinished."""
        return self.entry_type == "directory" and layout.is_save(self.location)


def find_steps(run: Location) -> list[RunStep]:
    """Lists the numbered checkpoints in a directory in order, whether finished or not."""
    numbered = _series(run).items()
    series = {
        prefix: steps
        for prefix, steps in numbered
        if _is_run(prefix, steps[0].location, steps[0].entry_type)
    }
    if not series and not file_names.weight_files(run):
        series = {prefix: steps for prefix, steps in numbered if _is_flax_run(prefix, steps[0])}
    if len(series) > 1:
        examples = natural_order(steps[-1].location.name for steps in series.values())
        cause = f"the directory holds several series of checkpoints, such as {quoted(examples)}"
        raise FormatError(run.path, cause, "Give the path of one checkpoint")
    return next(iter(series.values()), [])


def finished_steps(run: Location) -> list[RunStep]:
    """Lists a run's finished steps in order."""
    steps = find_steps(run)
    finished = [step for step in steps if step.is_finished() and not _lacks_commit(step, steps[0])]
    _require_steps(run, finished, steps)
    return finished


def series_of(entry: Location) -> list[RunStep]:
    """Lists the entries of a folder that differ from this one only in their number."""
    parsed = _parse(entry.name)
    return _series(entry.parent).get(parsed[0], []) if parsed else []


def are_shards(steps: list[RunStep]) -> bool:
    """Whether some numbered entries hold different leaves, as steps do not.

    The last is held against the first and the one before it. Shards may share a few leaves, such
    as a count of steps, and a run may gain or lose some.
    """
    series = list({step.number: step for step in steps}.values())
    compared = [series[-1], series[0], *series[1:-1][-1:]] if len(series) > 1 else []
    files = [file for step in compared for file in _weights_if_shard(step)]
    with contextlib.suppress(FormatError):  # Opening that step says what is wrong with it.
        names = [table.shapes_in(file).keys() for file in files]
        return any(2 * len(names[0] & x) < min(len(names[0]), len(x)) for x in names[1:])
    return False


def is_step(folder: Location) -> bool:
    """Whether a folder's name, with its contents, shows that it is a step of a run."""
    parsed = _parse(folder.name)
    return parsed is not None and _is_run(parsed[0], folder, "directory")


def step_and_siblings(folder: Location) -> tuple[RunStep | None, tuple[int, ...]]:
    """Returns the step that a folder is, if it is one, and the numbers of the run's other steps."""
    parsed = _parse(folder.name)
    if not parsed or not is_step(folder):
        return None, ()
    step = RunStep(parsed[1], folder, "directory", False)
    series: list[RunStep] = []
    with beside_the_path():
        series = series_of(folder)
    others = {other.number for other in series if not other.in_progress} - {step.number}
    step = next((other for other in series if other.location.name == folder.name), step)
    return step, tuple(sorted(others))


def read_latest(
    run: Location, context: ReadContext, read_step: Callable[[Location, ReadContext], Checkpoint]
) -> Checkpoint:
    """Reads a run's latest finished step with `read_step`, and records its others in the origin."""
    steps = find_steps(run)
    finished: list[RunStep] = []
    unfinished: list[RunStep] = []
    for step in reversed(steps):
        # Looking into each step of a long run on a server would cost a request apiece.
        assumed = finished and not context.tolerant and not step.in_progress
        (finished if assumed or step.is_finished() else unfinished).append(step)
    latest = (finished or unfinished)[0]
    if not finished and not (context.tolerant and latest.is_orbax_save()):
        raise unreadable.unfinished(latest.location.path)
    _require_steps(run, finished[::-1], steps)
    if _lacks_commit(latest, steps[0]):
        cause = (
            f"{quoted([latest.location.name])} lacks the {layout.COMMITTED} that the first step has"
        )
        raise FormatError(run.path, cause, "It may be unfinished: give the path of a step")
    interrupted = [step.location for step in unfinished if step is not latest]
    # Flax's own saver writes to its prefix and "tmp", and then renames the file.
    drafts = {"checkpoint_tmp", latest.location.name.rstrip("0123456789") + "tmp"}
    interrupted += [run / name for name in sorted(drafts & run.entries().keys())]
    for location in interrupted:
        context.note_unfinished(location.path, "warning" if finished else "error")
    noted = {"unfinished": sorted(location.name for location in interrupted)} if interrupted else {}
    checkpoint = read_step(latest.location, context)
    inner = checkpoint.origin.step
    if inner is not None:  # The origin has room for one run's steps.
        inner_steps = itertools.chain(*_series(latest.location).values())
        read = {step.location.name for step in inner_steps if step.number == inner}
        checkpoint = with_unread(checkpoint, latest.location, read)
    checkpoint = with_origin(
        with_notes(checkpoint, noted),
        path=run.path,
        step=latest.number,
        other_steps=tuple(sorted({step.number for step in finished} - {latest.number})),
    )
    # A second file of the latest step is an item. Orbax and Flax keep their own folders in a run.
    named = {step.location.name for step in finished if step.number != latest.number}
    named |= {location.name for location in (latest.location, *interrupted)}
    own = {"metadata", *(f"{name}_gda" for name in named)}
    return with_unread(checkpoint, run, named | own)


def _require_steps(run: Location, finished: list[RunStep], steps: list[RunStep]) -> None:
    """Raises unless numbered entries are whole checkpoints, in the order that they were saved."""
    names = [step.location.name for step in finished]
    if not names:
        return
    if are_shards(finished):
        cause = f"{quoted(names, 5)} hold different leaves, so they are shards and not steps"
        raise FormatError(run.path, cause, JOIN_SHARDS)
    epochs = [int(epoch) for name in names for epoch in re.findall(_EPOCH, name)[:1]]
    if epochs != sorted(epochs):
        cause = f"the epochs and the steps of {quoted(names, 5)} give different orders"
        raise FormatError(run.path, cause, "Give the path of one checkpoint")
    if re.match(_MAY_BE_RANK, names[0]) and [step.number for step in steps] in _RANKS:
        cause = f"{quoted(names, 5)} may be steps, or a part from each process"
        raise FormatError(run.path, cause, "Give the path of one, or name them step_0, step_1, ...")


def _lacks_commit(step: RunStep, first: RunStep) -> bool:
    """Whether a step may be an old Orbax's and unfinished, going by the run's first step."""
    if "file" in (step.entry_type, first.entry_type) or file_names.weight_files(step.location):
        return False
    is_marked = layout.COMMITTED in step.location.entries() or step.is_orbax_save()
    return not is_marked and layout.COMMITTED in first.location.entries()


def _weights_if_shard(step: RunStep) -> list[Location]:
    """Returns the one file of weights of an entry, unless its name says that it is a step."""
    place, prefix = step.location, (_parse(step.location.name) or ("", 0))[0]
    if re.search(_SAYS_STEP, prefix):
        return []
    if step.entry_type == "file":
        return [place] if file_names.is_weights(place.name) else []
    names = [] if re.search("checkpoint|ckpt", prefix) else file_names.weight_files(place)
    return [place / names[0]] if len(names) == 1 else []


def _awaits_weights(step: Location) -> bool:
    """Whether a step that is saved in place has no weights yet, or only its first shards."""
    only_text = all(name[0] == "." or name.endswith((".json", ".md")) for name in step.entries())
    has_metadata = any(name.endswith(".metadata") for name in step.entries())
    if only_text or (file_names.is_distcp(step) and not has_metadata):
        return True
    shards = map(file_names.parse_shard, file_names.weight_files(step))  # None with an index.
    return any(
        int(shard.digits) == 1 and shard.sibling(shard.total) not in step.entries()
        for shard in shards
        if shard
    )


def _series(run: Location) -> dict[str, list[RunStep]]:
    """Groups a directory's numbered entries by the text before the number, each group in order."""
    entries, series = run.entries(), defaultdict(list)
    last = {
        pointer.name.removesuffix("LAST"): big_vision.parse_pointer(pointer)[1]
        for pointer in big_vision.pointers(run)
    }
    for name, entry_type in entries.items():
        parsed = _parse(name)
        if parsed:
            prefix, number = parsed
            ahead = number > last[prefix] if prefix in last else name.endswith("-tmp")
            series[prefix].append(
                RunStep(number, run / name, entry_type, ahead or layout.is_temporary(name))
            )
    for steps in series.values():  # Of two files of one step, the preferred format comes last.
        steps.sort(key=lambda step: (step.number, -file_names.preference(step.location.name)))
    return series


def _parse(name: str) -> tuple[str, int] | None:
    """Splits a name into its prefix and step number, or returns None if it cannot be a step."""
    match = re.fullmatch(_NUMBERED, layout.final_name(name)) if len(name) < 256 else None
    if not match or name[0] == "." or (match[3] and not file_names.is_weights(name)):
        return None
    return re.sub(_EPOCH, "epoch", match[1]), int(match[2])


def _is_run(prefix: str, first: Location, entry_type: EntryType) -> bool:
    """Whether the numbers after `prefix` are steps, judging by the prefix and the first entry."""
    if re.search(_SAYS_STEP, prefix) or re.search(_MAY_BE_STEP, prefix):
        return True
    if not prefix.endswith("_") or entry_type == "file":
        return False
    entries = first.entries()  # Orbax takes any prefix, and puts items in its steps.
    return "default" in entries or (
        layout.SAVE_METADATA in entries and layout.TREE_METADATA not in entries
    )


def _is_flax_run(prefix: str, first: RunStep) -> bool:
    """Whether a series looks saved by Flax's `save_checkpoint`, which takes any prefix.

    It writes msgpack files with no suffix, or trees through Orbax's PyTree handler.
    """
    location = first.location
    if not prefix.endswith(("_", "-")) or re.search(_SAYS_NO_STEP, prefix):
        return False
    with contextlib.suppress(FormatError):
        if first.entry_type == "file":
            with contextlib.closing(location.open()) as blob:
                return location.name[-1].isdigit() and table.identify(blob) == "msgpack"
        if layout.SAVE_METADATA not in location.entries():
            return location.entries().get("checkpoint") == "file"
        handler = read_json(location / layout.SAVE_METADATA).get("item_handlers")
        return layout.is_tree(location) and "Standard" not in str(handler)
    return False
