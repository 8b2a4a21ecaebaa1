"""Turns a pickle's records into a tree. An unknown object becomes a dict of its attributes."""

from collections.abc import Callable, Mapping
from typing import Any

from paramtree._formats import limits
from paramtree._formats.files.pickle import values
from paramtree._formats.files.pickle.machine import DICT, LIST, Global, Machine, Record
from paramtree._formats.leaves import number
from paramtree._formats.limits import Subtree
from paramtree._storage import damage

Handler = Callable[["Builder", Record], Subtree]
"""Builds the tree for the calls of one class or function."""

_FREE_REPEATS = 100_000


class Builder:
    """Builds the tree of one pickle.

    `handlers` build the objects that we know. Each is keyed by the top-level package and the name
    of the class or function that the pickle calls. `default` builds all the others.
    """

    def __init__(
        self, machine: Machine, handlers: Mapping[tuple[str, str], Handler], default: Handler
    ) -> None:
        self.path, self._depth = machine.cursor.path, 0
        self._handlers, self._default = handlers, default
        self._built: dict[int, tuple[Subtree, int, Any]] = {}
        # A few bytes can refer to a list twice at each of many levels.
        most = _FREE_REPEATS + 16 * machine.operations
        self._limit, self._nodes = damage.Limit(most, "values for a pickle of its size"), 0

    def node(self, value: Any) -> Subtree:
        """Returns the tree for any value of the pickle. One that is used twice is built once."""
        self.count_nodes(1)
        if value is None:
            return None
        if isinstance(value, int | float):
            return number(value)
        if isinstance(value, Global):
            return f"{value.module}.{value.name}"
        if id(value) in self._built:
            node, cost, _ = self._built[id(value)]
            self.count_nodes(cost)
            return node
        before = self._nodes
        self._built[id(value)] = None, 0, value  # A reference back to a parent gives None.
        self._depth += 1
        limits.DEPTH.check(self._depth, self.path)
        node = self._build(value)
        self._depth -= 1
        self._built[id(value)] = node, self._nodes - before, value  # Kept, so its id is not reused.
        return node

    def count_nodes(self, nodes: int) -> None:
        """Counts nodes against a limit, so that a tiny pickle cannot expand without bound."""
        self._nodes += nodes
        self._limit.check(self._nodes, self.path)

    def malformed(self, record: Record) -> Exception:
        """Makes the error for a call whose arguments are not what its handler expects."""
        return damage.corrupt(self.path, f"a call of {record.callee.name} has wrong arguments")

    def _build(self, value: Any) -> Subtree:
        if type(value) is tuple:
            return tuple([self.node(item) for item in value])
        if not isinstance(value, Record):
            return values.text(value)
        package, name = value.callee.module.partition(".")[0], value.callee.name
        return self._handlers.get((package, name), self._default)(self, value)

    def contents(self, record: Record) -> Subtree:
        """Builds any object from all its parts: entries, attributes, items and arguments."""
        if record.callee == LIST:
            return [self.node(item) for item in record.items]
        named = self._entries(record.entries)
        if record.callee == DICT:
            return named
        for part in self._attributes(record.state):
            if record.entries or record.callee.name == "OrderedDict":
                # PyTorch notes its modules' versions on a state dict, under this name.
                part = {key: child for key, child in part.items() if key != "_metadata"}
            named = {**part, **named} if named else part
        listed = [self.node(item) for item in record.items]
        args = [self.node(arg) for arg in record.args if not isinstance(arg, Global)]
        if not named and not listed:
            # One dict is how FrozenDict and Haiku's mappings are made; more are a named tuple's.
            return args[0] if len(args) == 1 and isinstance(args[0], dict | str) else tuple(args)
        if not named and not args:
            return listed
        args = [arg for arg in args if arg not in (None, {}, [], ())]
        if len(args) == 1 and isinstance(args[0], dict):
            return {**dict(enumerate(listed)), **args[0], **named}
        return {**dict(enumerate([*args, *listed])), **named}

    def _attributes(self, state: Any) -> list[dict[Any, Any]]:
        """Returns an object's pickled state as dicts of attributes, including its slots."""
        match state:
            case None:
                return []
            case (None | Record() as attributes, Record(callee=Global(name="dict")) as slots):
                nodes = [self.node(attributes) or {}, self.node(slots)]
                if all(isinstance(node, dict) for node in nodes):
                    return [node for node in nodes if isinstance(node, dict)]
        node = self.node(state)
        return [node if isinstance(node, dict) else {"state": node}]

    def _entries(self, entries: list[Any]) -> dict[Any, Subtree]:
        found: dict[Any, Subtree] = {}
        for raw, value in zip(entries[::2], entries[1::2], strict=False):
            key = _key(raw, len(found))
            self.count_nodes(len(key) >> 8 if isinstance(key, str) else 0)
            if key in found:
                raise damage.corrupt(self.path, "a dict has one key twice")
            found[key] = self.node(value)
        return found


def _key(raw: Any, position: int) -> str | int:
    """Turns any key of a dict into text or an integer. One that has no text becomes `#position`."""
    if type(raw) is int:
        return raw
    if isinstance(raw, Record) and len(raw.args) == 1 and not raw.state:  # An enum's member.
        raw = raw.args[0]
    parts = raw if type(raw) is tuple and 0 < len(raw) <= limits.DEPTH.most else (raw,)
    words = [
        str(part) if part is None or isinstance(part, int | float) else values.text(part)
        for part in parts
    ]
    if None in words:
        return f"#{position}"
    return "/".join(map(str, words))  # Tuples are the keys of Flax's `flatten_dict`.
