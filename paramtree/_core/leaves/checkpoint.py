"""A checkpoint is a lazy mapping from names to leaves, whatever they are stored in."""

import dataclasses
import functools
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping
from typing import Any, Literal, NamedTuple, Self

from paramtree._core.errors import UnknownNameError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import Tree, descend, ends
from paramtree._core.names import names
from paramtree._core.names.boxes import BareNames, bare_names

IN_MEMORY = "tree"
"""The `Origin.format` of a tree in memory."""


class StoredIn(NamedTuple):
    """The `Location` of a checkpoint's folder, and its file there, if it is only one."""

    folder: Any
    file: str = ""


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something wrong with a leaf, or with the checkpoint as a whole when `name` is empty."""

    name: str
    severity: Literal["error", "warning"]
    message: str


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a checkpoint was found, and what else is there."""

    path: str
    format: str
    step: int | None = None
    item: str | None = None
    other_steps: tuple[int, ...] = ()
    other_items: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    checksummed: bool = False
    """Whether reading the values verifies them."""
    subtree: str = ""
    """The part that was opened, which `path` ends in."""
    combined: bool = False
    """Whether it is an overlay or an average, whose `path` describes it and cannot be opened."""

    def inside(self, name: str) -> Self:
        """Returns the origin of the subtree `name`."""
        path = f"{self.path}{'/' if self.subtree else ':'}{name}"
        return dataclasses.replace(self, path=path, subtree=f"{self.subtree}/{name}".lstrip("/"))

    def __str__(self) -> str:
        return self.path if self.step is None else f"{self.path} (step {self.step})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, Leaf]):
    """A mapping from names to leaves, which are read only when asked for.

    `origin` says where it came from, and `strings` has the text that is stored beside the arrays.
    Use it in a `with` block, or call `close`, to release its files. Its other members serve
    paramtree's readers and writers, and may change.
    """

    leaves: Mapping[str, Leaf]
    origin: Origin
    strings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    stored_tree: Tree | None = None
    """The nesting, when the format keeps one. Otherwise names split on `/`."""
    audit: Callable[[], Iterable[Finding]] = tuple
    """What `check` reports beyond the errors of reading each leaf. Called after those reads."""
    close: Callable[[], None] = lambda: None
    stored_in: StoredIn | None = None
    layers: tuple["Checkpoint", ...] = ()
    """The checkpoints that an overlay is made of, from its base up."""
    pick: Callable[[Any], set[str]] | None = None
    """Finds the leaves that an NNX filter picks, in a tree that has NNX variables."""

    @classmethod
    def from_tree(cls, tree: Tree, origin: Origin, **fields: Any) -> Self:
        """Makes a checkpoint that remembers the nesting of its leaves and strings."""
        paths: dict[str, tuple[Any, ...]] = {}
        leaves, strings = {}, {}
        for path, end in ends(tree):
            name = "/".join(map(str, path))
            if paths.setdefault(name, path) is not path:
                raise names.name_clash(name, paths[name], path)
            if isinstance(end, Leaf):
                leaves[name] = end
            else:
                strings[name] = end
        return cls(leaves, origin, strings, tree, **fields)

    def __getitem__(self, name: str) -> Leaf:
        try:
            return self.leaves[name]
        except KeyError:
            if any(leaf.startswith(f"{name}/") for leaf in self.leaves):
                raise UnknownNameError(
                    f"{name!r} is a subtree. Open it as 'path:{name}'."
                ) from None
            raise names.unknown_name(str(name), self.leaves, self.origin.path) from None

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the leaf of this name, or `default`, without looking for near names."""
        return self.leaves.get(key, default)

    def __contains__(self, name: object) -> bool:
        return name in self.leaves

    def __iter__(self) -> Iterator[str]:
        return iter(self.leaves)

    def keys(self) -> KeysView[str]:  # The inherited views would call back for each name.
        return self.leaves.keys()

    def items(self) -> ItemsView[str, Leaf]:
        return self.leaves.items()

    def __len__(self) -> int:
        return len(self.leaves)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.origin.path!r}: {self.origin.format}, {len(self):,} leaves>"

    @functools.cached_property
    def bare(self) -> BareNames:
        """Each leaf's name without the `/value` of a stored box."""
        return bare_names(self.leaves)

    def tree(self) -> Tree:
        """Returns the leaves and strings, nested as they were stored."""
        if self.stored_tree is not None:
            return self.stored_tree
        return names.nest([*self.leaves.items(), *self.strings.items()])

    def subtree(self, name: str) -> Self:
        """Returns the leaf `name` under its last key, or else what lies under that prefix."""
        name = name.strip("/")
        origin = self.origin.inside(name)
        part = dataclasses.replace(self, origin=origin, stored_in=None, layers=(), pick=None)
        if name in self.leaves:  # Even if other names start with it, as bitsandbytes' do.
            alone = {name.rpartition("/")[2]: self.leaves[name]}
            return dataclasses.replace(part, leaves=alone, strings={}, stored_tree=None)
        slashed = any(leaf.startswith(f"{name}/") for leaf in self.leaves)
        prefix = name + ("/" if slashed else ".")
        leaves, strings = _under(self.leaves, prefix), _under(self.strings, prefix)
        if not leaves and (strings or name in self.strings):
            raise UnknownNameError(
                f"{names.quoted([name])} holds only text, and no arrays. "
                "`paramtree show` prints the text of the whole checkpoint."
            )
        if not leaves:
            raise names.unknown_name(name, self.leaves, self.origin.path)
        nesting = descend(self.stored_tree, prefix, len(leaves) + len(strings))
        return dataclasses.replace(part, leaves=leaves, strings=strings, stored_tree=nesting)


def _under(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name[len(prefix) :]: end for name, end in named.items() if name.startswith(prefix)}
