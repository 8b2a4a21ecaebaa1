"""Explains a changed checkpoint inside `git diff`.

Git passes the file's name, then a temporary copy, a hash and a mode for each version, and then the
new name if there is one. It gives up on all later files if its driver fails, so a version that
cannot be read is reported as text.
"""

import contextlib
from collections.abc import Sequence

import paramtree as pt
from paramtree._cli.arguments import shown
from paramtree._cli.output import text_of
from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._formats.metadata import with_origin
from paramtree._sources import open_checkpoint

_ABSENT = "/dev/null"


def explain_change(arguments: Sequence[str]) -> str:
    """Returns the diff of two versions of a file, or the overview of one that came or went."""
    match arguments:
        case [name]:
            return shown(f"{name} has a merge conflict.")
        case [name, old, _, _, new, _, _, *renamed]:
            new_name = renamed[0] if renamed else name
        case _:
            raise UsageError("git-diff takes git's arguments", "To compare two files, use diff")
    versions = [(old, f"a/{name}"), (new, f"b/{new_name}")]
    versions = [(path, label) for path, label in versions if path != _ABSENT]
    verb = "Changed"
    if len(versions) < 2:
        verb = "Added" if old == _ABSENT else "Removed"
    with contextlib.ExitStack() as stack:
        try:
            sides = []
            for path, label in versions:
                side = stack.enter_context(open_checkpoint(f"{path}::part"))  # It may be a shard.
                sides.append(with_origin(side, path=label))
            text = text_of(pt.diff(*sides) if len(sides) == 2 else pt.overview(*sides, fold=True))
        except (ParamtreeError, OSError) as error:
            # The new version may be the file itself, whose name is part of the old one's path.
            path, label = next((x for x in versions if x[0] in str(error)), versions[0])
            text = shown(str(error).replace(path, label))
    return f"{shown(f'{verb}: {new_name}')}\n{text}\n"
