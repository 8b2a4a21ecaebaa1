"""A run is a directory of numbered checkpoints. This finds them, and tells which were finished."""

import contextlib
import dataclasses
import re
from collections import defaultdict

from paramtree._core.errors import FormatError, ParamtreeError
from paramtree._core.names import natural_order, quoted
from paramtree._formats.folders import big_vision, models
from paramtree._formats.metadata import read_json
from paramtree._formats.storage.base import Kind, Location

# Orbax, T5X and Transformers write under these names, and rename when they are done.
_TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp.*|\.tmp-[0-9]+$|^tmp-(?=checkpoint-)")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})(?:-tmp)?((?:\.[a-z]+)*)")
# A number after any other word may be a size, a shard or a seed: resnet50, rank_0.
_SAYS_STEP = re.compile(
    r"(?i)^$|(checkpoint|ckpt|step|epoch|iter|iteration)[-_.=]?$"
    r"|^(model|params|weights|state|snapshot)[-_]$|\.(bv|npz)-$"
)


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    location: Location
    kind: Kind
    under_way: bool
    """Whether its name, or the run's record of its last save, shows that it is not finished."""

    @property
    def finished(self) -> bool:
        return not self.under_way and (self.kind == "file" or is_finished(self.location))


def find(run: Location) -> list[Step]:
    """The numbered checkpoints in a directory, finished or not, in order."""
    series = {prefix: steps for prefix, steps in _series(run).items() if _is_run(prefix, steps)}
    if len(series) > 1:
        examples = natural_order(steps[-1].location.name for steps in series.values())
        cause = f"the directory holds several series of checkpoints, such as {quoted(examples)}"
        raise FormatError(run.path, cause, "Give the path of one checkpoint")
    return next(iter(series.values()), [])


def place(location: Location) -> tuple[int | None, tuple[int, ...]]:
    """The number of a step that was opened by its own path, and those of the steps beside it."""
    if not (parsed := _parse(location.name)):
        return None, ()
    prefix, number = parsed
    if not _is_run(prefix, [Step(number, location, "directory", False)]):
        return None, ()
    others: set[int] = set()
    with contextlib.suppress(ParamtreeError):  # The run itself may be closed to us.
        others = {s.number for s in _series(location.parent).get(prefix, []) if not s.under_way}
    return number, tuple(sorted(others - {number}))


def _series(run: Location) -> dict[str, list[Step]]:
    entries, series = run.entries(), defaultdict(list)
    last = {
        name.removesuffix("LAST"): big_vision.pointed_to(run / name)[1]
        for name in entries
        if name.endswith(big_vision.POINTER)
    }
    for name, kind in entries.items():
        if parsed := _parse(name):
            prefix, number = parsed
            ahead = number > last[prefix] if prefix in last else name.endswith("-tmp")
            series[prefix].append(Step(number, run / name, kind, ahead or is_temporary(name)))
    for steps in series.values():  # Of two files of one step, the preferred format comes last.
        steps.sort(key=lambda step: (step.number, -models.rank(step.location.name)))
    return series


def _parse(name: str) -> tuple[str, int] | None:
    match = _NUMBERED.fullmatch(final_name(name)) if len(name) < 256 else None
    if not match or name[0] == "." or (match[3] and not models.is_weights(name)):
        return None
    return re.sub(r"epoch[-_=]?[0-9]+", "epoch", match[1]), int(match[2])


def _is_run(prefix: str, steps: list[Step]) -> bool:
    if _SAYS_STEP.search(prefix):
        return True
    if not prefix.endswith("_") or steps[0].kind == "file":
        return False
    entries = steps[0].location.entries()  # Orbax takes any prefix, and puts items in its steps.
    return "default" in entries or (
        "_CHECKPOINT_METADATA" in entries and "_METADATA" not in entries
    )


def final_name(name: str) -> str:
    return _TEMPORARY.sub("", name)


def is_temporary(name: str) -> bool:
    return final_name(name) != name


def is_finished(folder: Location) -> bool:
    entries = folder.entries()
    if not entries or any(map(is_temporary, [folder.name, *entries])):
        return False
    if "commit_success.txt" in entries or "_CHECKPOINT_METADATA" not in entries:
        return True
    # On object stores Orbax cannot rename, so it writes in place and records when it is done.
    try:
        times = read_json(folder / "_CHECKPOINT_METADATA")
    except FormatError:
        return True  # Opening the step says what is wrong with this file.
    return not times.get("init_timestamp_nsecs") or bool(times.get("commit_timestamp_nsecs"))


def unfinished(location: Location) -> FormatError:
    cause = "this save is unfinished: it was interrupted, or is still being written"
    return FormatError(location.path, cause, "Wait for it, or use an earlier step")
