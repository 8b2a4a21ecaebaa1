"""What the readers of one checkpoint share: its open files, and what to do about damage."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from paramtree._core.checkpoint import Checkpoint, Finding, Origin
from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaf import Leaf
from paramtree._core.nesting import Tree, children
from paramtree._formats import limits
from paramtree._storage.location import Location, Source

T = TypeVar("T")
R = TypeVar("R")
Node = Tree | Leaf | str | None

_PARALLEL_REQUESTS = 8
_LONE_NAME = "array"
"""The name of a leaf that is all that its file holds."""


@dataclasses.dataclass
class Reading:
    tolerant: bool
    findings: list[Finding] = dataclasses.field(default_factory=list)
    verifications: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    """Checks that cost too much at opening. Each raises a FormatError if it fails."""
    _sources: list[Source] = dataclasses.field(default_factory=list)

    def open(self, location: Location) -> Source:
        self._sources.append(location.open())
        return self._sources[-1]

    def report(self, error: FormatError, name: str = "") -> None:
        """Raises the error, or under `tolerant` keeps it for the audit."""
        if not self.tolerant:
            raise error
        self.findings.append(Finding(name, "error", str(error)))

    @contextlib.contextmanager
    def salvaging(self, name: str = "") -> Iterator[None]:
        """Reports a FormatError in its block, so that a tolerant reader goes on after it."""
        try:
            yield
        except FormatError as error:
            self.report(error, name)

    def audit(self) -> Iterator[Finding]:
        yield from self.findings
        for verify in self.verifications:
            try:
                verify()
            except FormatError as error:
                yield Finding("", "error", str(error))

    def close(self) -> None:
        for source in self._sources:
            source.close()


def concurrently(
    work: Callable[[T], R], items: Iterable[T], remote: bool
) -> Iterator[tuple[T, Callable[[], R]]]:
    """Each item, with a function that gives its result. Waits on a server overlap."""
    if not remote:
        yield from ((item, functools.partial(work, item)) for item in items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        yield from [(item, pool.submit(work, item).result) for item in items]
    finally:
        pool.shutdown(cancel_futures=True)


def from_tree(tree: Node, origin: Origin) -> Checkpoint:
    if isinstance(tree, Leaf):
        tree = {_LONE_NAME: tree}
    if not isinstance(tree, dict | list | tuple):
        raise FormatError(origin.path, "it holds no arrays", "Give a file of weights")
    _measure(tree, origin.path, 1)
    try:
        return Checkpoint.from_tree(tree, origin)
    except UsageError as error:
        clash = str(error).removesuffix(". Rename one of these keys.")
        fix = "Rename one of these keys in the program that saves it"
        raise FormatError(origin.path, clash[0].lower() + clash[1:], fix) from None


def _measure(node: Tree, path: str, depth: int) -> tuple[int, int]:
    """Counts a tree's ends and the characters of their names, before any name is built."""
    limits.DEPTH.check(depth, path)
    count = characters = 0
    for key, child in children(node):
        inner = (
            _measure(child, path, depth + 1) if isinstance(child, dict | list | tuple) else (1, 0)
        )
        count += inner[0]
        characters += inner[1] + inner[0] * (len(key) + 1 if isinstance(key, str) else 2)
    limits.LEAVES.check(count, path)
    limits.NAMES.check(characters, path)
    return count, characters


def with_origin(checkpoint: Checkpoint, **fields: Any) -> Checkpoint:
    return dataclasses.replace(checkpoint, origin=dataclasses.replace(checkpoint.origin, **fields))
