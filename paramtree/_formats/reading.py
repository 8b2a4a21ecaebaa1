"""What the readers of one checkpoint share: its open files, and what to do about damage."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

from paramtree._core.checkpoint import Checkpoint, Finding, Origin, Tree, children
from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaf import Leaf
from paramtree._formats import damage, limits
from paramtree._formats.storage.base import Location, Source

Node = Tree | Leaf | str | None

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


def parse_json(text: bytes, path: str, what: str = "it") -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise damage.corrupt(path, f"{what} has one key twice")
        return found

    try:
        parsed = json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError):
        error = damage.impostor(path, text[:512]) if what == "it" else None
        raise error or damage.corrupt(path, f"{what} is truncated or is not valid JSON") from None
    if not isinstance(parsed, dict):
        raise damage.corrupt(path, f"{what} is not a JSON object")
    return parsed


def read_metadata(location: Location) -> bytes:
    with contextlib.closing(location.open()) as source:
        limits.HEADER.check(source.size, source.path)
        return source.read(0, source.size)


def read_json(location: Location) -> dict[str, Any]:
    return parse_json(read_metadata(location), location.path)
