"""The errors for damaged files, and the limits that catch a damaged size before it is used."""

import dataclasses

from paramtree._core.errors import FormatError

AGAIN = "Download or copy it again; if the original is the same, use another checkpoint"


def corrupt(path: str, cause: str) -> FormatError:
    """Makes the error for a file whose contents contradict its format."""
    return FormatError(path, f"the file is damaged: {cause}", AGAIN)


def truncated(path: str, size: int, needed: int) -> FormatError:
    """Makes the error for a file that is shorter than its contents require."""
    cause = f"the file is truncated: it has {size:,} bytes, and needs at least {needed:,}"
    return FormatError(path, cause, AGAIN)


def rewritten(path: str) -> FormatError:
    """Makes the error for a file on a disk that was written to while it was open."""
    return FormatError(path, "the file changed after it was opened", "Open it again")


@dataclasses.dataclass(frozen=True)
class Limit:
    """The largest count of something that a file may declare. `what` names it in the error."""

    most: int
    what: str

    def check(self, count: int, path: str) -> None:
        """Raises a FormatError about `path` if `count` is over the limit."""
        if count > self.most:
            cause = f"it declares more than the limit of {self.most:,} {self.what}"
            raise FormatError(path, cause, "It is probably damaged: fetch or save it again")


METADATA_LIMIT = Limit(1 << 30, "bytes of metadata")
