"""A run is a directory of numbered checkpoints. This finds them, and tells which were finished."""

import contextlib
import dataclasses
import re
from collections import defaultdict

from paramtree._core.errors import FormatError, ParamtreeError
from paramtree._core.names import natural_order, quoted
from paramtree._formats import big_vision
from paramtree._formats.folders import models
from paramtree._formats.metadata import read_json
from paramtree._storage.location import Kind, Location

_COMMITTED = "commit_success.txt"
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

    def is_finished(self, first: "Step") -> bool:
        """`first` is the run's earliest step, which shows what a finished one looks like."""
        if self.under_way or self.kind == "file":
            return not self.under_way
        marks = {_COMMITTED, "_CHECKPOINT_METADATA"} & self.location.entries().keys()
        if not marks and first.kind == "directory" and _COMMITTED in first.location.entries():
            return False
        return is_finished(self.location)


def find(run: Location) -> list[Step]:
    """The numbered checkpoints in a directory, finished or not, in order."""
    series = {prefix: steps for prefix, steps in _series(run).items() if _is_run(prefix, steps)}
    if len(series) > 1:
        examples = natural_order(steps[-1].location.name for steps in series.values())
        cause = f"the directory holds several series of checkpoints, such as {quoted(examples)}"
        raise FormatError(run.path, cause, "Give the path of one checkpoint")
    return next(iter(series.values()), [])


def place(folder: Location) -> tuple[Step | None, tuple[int, ...]]:
    """The step that a directory opened by its own path is, and the numbers of those beside it."""
    if not (parsed := _parse(folder.name)):
        return None, ()
    prefix, step = parsed[0], Step(parsed[1], folder, "directory", False)
    if not _is_run(prefix, [step]):
        return None, ()
    series: list[Step] = []
    with contextlib.suppress(ParamtreeError):  # The run itself may be closed to us.
        series = _series(folder.parent).get(prefix, [])
    others = {other.number for other in series if not other.under_way} - {step.number}
    step = next((other for other in series if other.location.name == folder.name), step)
    return step, tuple(sorted(others))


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
    if _COMMITTED in entries or "_CHECKPOINT_METADATA" not in entries:
        return True
    # On object stores Orbax cannot rename, so it writes in place and records when it is done.
    try:
        times = read_json(folder / "_CHECKPOINT_METADATA")
    except FormatError:
        return True  # Opening the step says what is wrong with this file.
    return not times.get("init_timestamp_nsecs") or bool(times.get("commit_timestamp_nsecs"))
