"""Does in NumPy what the devices of a `shard_map` do together."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._running.arrays import as_numbers
from paramtree._running.primitives import CannotFollowError, Params
from paramtree._running.program import Node


def _sum(_: Params, __: int, parts: Sequence[Any]) -> Any:
    return functools.reduce(np.add, parts)


def _gather(params: Params, _: int, parts: Sequence[Any]) -> Any:
    join: Callable[..., Any] = np.concatenate if params["tiled"] else np.stack
    return join(parts, params["all_gather_dimension"])


def _scatter(params: Params, own: int, parts: Sequence[Any]) -> Any:
    return np.split(_sum(params, own, parts), len(parts), params["scatter_dimension"])[own]


def _exchange(params: Params, own: int, parts: Sequence[Any]) -> Any:
    pieces = [np.split(part, len(parts), params["split_axis"])[own] for part in parts]
    return np.concatenate(pieces, params["concat_axis"])


def _permute(params: Params, own: int, parts: Sequence[Any]) -> Any:
    senders = [source for source, target in params["perm"] if target == own]
    return parts[senders[0]] if senders else np.zeros_like(parts[own])


COLLECTIVES: dict[str, Callable[[Params, int, Sequence[Any]], Any]] = {
    "psum": _sum,
    "psum_invariant": _sum,
    "pmax": lambda _, __, parts: functools.reduce(np.maximum, parts),
    "pmin": lambda _, __, parts: functools.reduce(np.minimum, parts),
    "all_gather": _gather,
    "all_gather_invariant": _gather,
    "reduce_scatter": _scatter,
    "all_to_all": _exchange,
    "ppermute": _permute,
}
"""Each takes its parameters, a device's position in its group, and the arrays of the group."""


@dataclasses.dataclass(eq=False)
class Device:
    """One position in a mesh, with the collectives that it has come to."""

    lengths: Mapping[str, int]
    position: Mapping[str, int]
    collectives: list[tuple[Node, Any]] = dataclasses.field(default_factory=list)

    def index_in(self, axes: Any) -> int:
        """Its position along one axis of the mesh, or along several that are joined."""
        index = 0
        for axis in self._names(axes):
            index = index * self.lengths[axis] + self.position[axis]
        return index

    def _names(self, axes: Any) -> list[str]:
        return [it for it in (axes if isinstance(axes, tuple) else [axes]) if it in self.lengths]

    def region(self, spec: Any, shape: Sequence[int]) -> tuple[slice, ...]:
        """Where its shard lies in an array that is partitioned by `spec`."""
        region = []
        for axes, length in zip(spec, shape, strict=False):
            share = length // math.prod(self.lengths[axis] for axis in self._names(axes))
            region.append(slice(self.index_in(axes) * share, (self.index_in(axes) + 1) * share))
        return tuple(region)

    def shard_of(self, spec: Any, array: Any) -> Any:
        return array[self.region(spec, array.shape)]

    def group(self, params: Params, everyone: Sequence["Device"]) -> list["Device"]:
        """The devices with which it shares a collective, in their order."""
        axes = params.get("axis_name", params.get("axes"))
        fixed = [axis for axis in self.lengths if axis not in self._names(axes)]
        peers = [it for it in everyone if all(it.position[a] == self.position[a] for a in fixed)]
        peers.sort(key=lambda it: it.index_in(axes))
        for indices in params.get("axis_index_groups") or ():
            if self.index_in(axes) in indices:
                return [peers[index] for index in indices]
        return peers


def devices(eqn: Any) -> list[Device]:
    """The positions along the axes of the mesh that a `shard_map` takes over."""
    manual = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes"))
    lengths = {axis: n for axis, n in eqn.params["mesh"].shape.items() if axis in manual}
    positions = itertools.product(*map(range, lengths.values()))
    return [Device(lengths, dict(zip(lengths, it, strict=True))) for it in positions]


def connect(everyone: Sequence[Device]) -> None:
    """Gives the node of each collective the operands of the other devices, too."""
    operands = {it: [node.inputs[0] for node, _ in it.collectives] for it in everyone}
    for device in everyone:
        for at, (node, eqn) in enumerate(device.collectives):
            group = device.group(eqn.params, everyone)
            node.inputs = tuple(operands[peer][at] for peer in group)
            node.compute = functools.partial(_run, eqn, group.index(device), node.shape)
    for device in everyone:
        device.collectives.clear()


def _run(eqn: Any, own: int, shape: Sequence[int], *parts: Any) -> Any:
    made = COLLECTIVES[eqn.primitive.name](eqn.params, own, list(map(as_numbers, parts)))
    return np.reshape(made, shape)


def not_connected(*_: Any) -> None:
    raise CannotFollowError("a branch inside shard_map depends on a collective")


def joined(everyone: Sequence[Device], spec: Any, shape: Sequence[int], *parts: Any) -> Any:
    """The array whose shards the devices have. Of replicas, the first counts."""
    whole = np.empty(shape, as_numbers(parts[0]).dtype)
    for device, part in reversed(list(zip(everyone, parts, strict=True))):
        whole[device.region(spec, shape)] = part
    return whole
