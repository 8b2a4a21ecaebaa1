"""A run is a directory of numbered checkpoints. This finds them, and tells which were finished."""

import dataclasses
import re
from collections import defaultdict

from paramtree._core.errors import FormatError
from paramtree._core.names import natural_order, quoted
from paramtree._formats.folders import models
from paramtree._formats.reading import read_json
from paramtree._formats.storage.base import Kind, Location

_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})((?:\.[a-z]+)*)")
# Orbax, Transformers and big_vision write under these names, and rename when done.
_TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp.*|^tmp-(?=checkpoint-)|(?<=[0-9])-tmp$")
_NOT_STEPS = re.compile(
    r"(?i)(^\.|-of-|process_|consolidated\.|(^|[^a-z])(v|(shard|part|rank|layer|block|expert|"
    r"seed|fold|run|trial|version|state|tp|pp)s?)[-_.=]?)$|^\."
)


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    location: Location
    kind: Kind


def find(run: Location) -> list[Step]:
    """The numbered checkpoints in a directory, finished or not, in order."""
    families: dict[str, list[Step]] = defaultdict(list)
    for name, kind in run.entries().items():
        if parsed := parse(name, kind):
            families[parsed[0]].append(Step(parsed[1], run / name, kind))
    if len(families) > 1:
        families = {prefix: steps for prefix, steps in families.items() if _says_step(prefix)} or (
            families
        )
    if len(families) > 1:
        examples = natural_order(steps[0].location.name for steps in families.values())
        cause = f"the directory holds several series of checkpoints, such as {quoted(examples)}"
        raise FormatError(run.path, cause, "Give the path of one checkpoint")
    found = next(iter(families.values()), [])
    return sorted(found, key=lambda step: (step.number, -models.rank(step.location.name)))


def parse(name: str, kind: Kind) -> tuple[str, int] | None:
    """The prefix and the number of a step's name."""
    match = _NUMBERED.fullmatch(_TEMPORARY.sub("", name))
    if not match or _NOT_STEPS.search(match[1]):
        return None
    if kind == "file" and not (models.is_weights(name) if match[3] else _says_step(match[1])):
        return None
    return match[1], int(match[2])


def _says_step(prefix: str) -> bool:
    return bool(re.search(r"(?i)(^|checkpoint|ckpt|step|epoch|iter)[-_.=]?$", prefix))


def is_temporary(name: str) -> bool:
    return ".orbax-checkpoint-tmp" in name or name.startswith("tmp-checkpoint-")


def is_finished(location: Location, kind: Kind = "directory") -> bool:
    if is_temporary(location.name):
        return False
    if kind == "file":
        return True
    entries = location.entries()
    if not entries or any(map(is_temporary, entries)):
        return False
    if "commit_success.txt" in entries or "_CHECKPOINT_METADATA" not in entries:
        return True
    # On object stores Orbax cannot rename, so it writes in place and records when it is done.
    try:
        times = read_json(location / "_CHECKPOINT_METADATA")
    except FormatError:
        return True  # Opening the step says what is wrong with this file.
    return not times.get("init_timestamp_nsecs") or bool(times.get("commit_timestamp_nsecs"))


def unfinished(location: Location) -> FormatError:
    cause = "this save is unfinished: it was interrupted, or is still being written"
    return FormatError(location.path, cause, "Wait for it, or use an earlier step")
