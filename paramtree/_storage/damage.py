"""x"""

import dataclasses

from paramtree._core.errors import FormatError

AGAIN = "Download or copy it again; if the original is the same, use another checkpoint"


def corrupt(path: str, cause: str) -> FormatError:
    return FormatError(path, f"the file is damaged: {cause}", AGAIN)


def truncated(path: str, size: int, needed: int) -> FormatError:
    cause = f"the file is truncated: it has {size:,} bytes, and needs at least {needed:,}"
    return FormatError(path, cause, AGAIN)


@dataclasses.dataclass(frozen=True)
class Limit:
    most: int
    what: str

    def check(self, count: int, path: str) -> None:
        if count > self.most:
            cause = f"it declares more than the limit of {self.most:,} {self.what}"
            raise FormatError(path, cause, "It is probably damaged: fetch or save it again")


METADATA_LIMIT = Limit(1 << 30, "bytes of metadata")
