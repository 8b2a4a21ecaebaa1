"""Turns a JAX model into a `Program`, by inlining its calls and unrolling its loops."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._core.errors import UsageError
from paramtree._models.bodies import body_of, inner_jaxprs
from paramtree._models.lines import Place, place_of
from paramtree._models.tracing import Trace, is_marker, name_stack
from paramtree._running import primitives, shards
from paramtree._running.arrays import as_numbers
from paramtree._running.calling import JaxModel, gradient_name
from paramtree._running.marking import find_changes, mark_comparable, mark_phases, mark_tables
from paramtree._running.program import (
    Evaluation,
    Node,
    Program,
    Reading,
    ancestors,
    descendants,
    of_kind,
)

READ_SCOPE = "paramtree_read_"
"""Starts the scope of an equation that only marks a line's reading an array. A number follows."""

_IDENTITIES = frozenset(
    """copy device_put name optimization_barrier sharding_constraint reshard mesh_cast
    layout_constraint pvary pbroadcast pcast""".split()  # noqa: SIM905
)
_WHOLE = frozenset(["pallas_call", "custom_linear_solve"])


def unroll(model: JaxModel, trace: Trace | None = None, lines: Sequence[str] = ()) -> Program:
    """Makes a node for each array that a model computes.

    `trace` is another trace of it, whose marks for reads are numbered as `lines` are.
    """
    trace = trace or model.trace
    builder = _Builder(trace, lines)
    given, inputs, cotangents = [], {}, []
    for source in model.sources:
        if source.kind in ("input", "cotangent"):
            node = inputs[source.name] = builder.source("input", source.array, live=True)
        else:
            node = builder.source("weight", source.array, weight=source.name)
        given.append(node)
        if source.kind == "cotangent":
            cotangents.append(node)
    made = builder.inline(trace.closed, given, _Scope())
    replaced = {it.result: node for it, node in zip(model.sources, given, strict=True) if it.result}
    results = {}
    for name, node in zip(trace.output_names, made, strict=True):
        is_unchanged = name.startswith("state/") and _is_unchanged(node, replaced.get(name))
        if node.has_numbers and not is_unchanged:
            results[name] = node
    nodes = builder.nodes
    _link(nodes)
    mark_phases(nodes, results)
    # What follows from a cotangent is backward, whatever its name stack says.
    for node in descendants(cotangents):
        if node.inputs:
            node.phase = "backward"
    changes, added = find_changes(results, replaced)
    # A result has a node of its own, since it may be wrong although what it returns is right.
    results = {name: _returned(node, len(nodes)) for name, node in results.items()}
    for node in of_kind("gradient", results).values():
        node.phase = "backward"  # Even if it is only zeros.
    nodes = sorted([*nodes, *added, *results.values()], key=lambda node: node.index)
    _link(nodes)
    for node in ancestors([*results.values(), *added]):
        node.needed = True
    mark_tables(nodes)
    mark_comparable(nodes)
    stacked = {node.inputs[0].origin for node in nodes if node.layer is not None}
    owners = {f"gradient/{gradient_name(model.sources, at)}": it for at, it in enumerate(given)}
    return Program(
        nodes,
        inputs,
        results,
        [it for it in nodes if it.weight is not None and it.users and it not in stacked],
        {name: node for name, node in owners.items() if name in results},
        changes,
        replaced,
        [Reading(node.index, after.index, line) for node, after, line in builder.reads],
        sorted(builder.opaque),
        followed=trace.failure is None,
        donates=builder.donates,
    )


def _is_unchanged(node: Node, old: Node | None) -> bool:
    """Whether a result is a weight or an input that was only handed on, perhaps through a scan.

    `old` is the leaf that it replaces, if that is known. A copy of another one is then a change.
    """
    parts = node.origin.inputs if node.origin.op == "stack" else [node]
    if old and old.weight:
        return all(it.origin.weight == old.weight for it in parts)
    if old:
        return node.origin is old
    return all(it.origin.weight is not None or it.origin.op == "input" for it in parts)


def _returned(node: Node, index: int) -> Node:
    where = node.module, node.step, node.place, None, node.phase
    return Node(index, "return", (node,), lambda array: array, node.shape, node.dtype, *where)


def _link(nodes: Sequence[Node]) -> None:
    """Numbers the nodes, and tells each one its users and whether it depends on the inputs."""
    for index, node in enumerate(nodes):
        node.index = index
        node.live = node.op == "input" or any(source.live for source in node.inputs)
        node._users.clear()
        for source in node.inputs:
            source.add_user(node)


class _Scope(NamedTuple):
    stack: str = ""
    place: Place = Place()
    step: int | None = None
    device: shards.Device | None = None


class _Builder:
    def __init__(self, trace: Trace, lines: Sequence[str]) -> None:
        self.nodes: list[Node] = []
        self.opaque: set[str] = set()
        self.reads: list[tuple[Node, Node, str]] = []
        self.donates = False
        self._trace, self._lines = trace, lines
        self._path = functools.cache(trace.path)
        self._places: dict[tuple[int, Place], Place] = {}
        self._constants: dict[int, tuple[Any, Node]] = {}
        self._values = Evaluation()  # Only for the conditions of `cond` and `while`.

    def source(self, op: str, array: Any, **fields: Any) -> Node:
        if isinstance(array, jax.ShapeDtypeStruct):
            return self._add(op, (), functools.partial(_refuse, op), array, _Scope(), **fields)
        dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
        aval = jax.ShapeDtypeStruct(array.shape, dtype)
        compute = functools.partial(_on_host, array, dtype)
        return self._add(op, (), compute, aval, _Scope(), **fields)

    def _add(
        self, op: str, inputs: Sequence[Node], compute: Any, aval: Any, at: _Scope, **fields: Any
    ) -> Node:
        fields.setdefault("live", any(source.live for source in inputs))
        phase = "backward" if "transpose(" in at.stack else "forward"
        fields |= {"module": self._path(at.stack), "step": at.step, "place": at.place}
        index, shape = len(self.nodes), tuple(aval.shape)
        node = Node(index, op, tuple(inputs), compute, shape, aval.dtype, phase=phase, **fields)
        self.nodes.append(node)
        return node

    def inline(self, jaxpr: Any, arguments: Sequence[Node], outer: _Scope) -> list[Node]:
        """Adds the nodes of a jaxpr, closed or not, and returns those of its results."""
        constants = [self._constant(const) for const in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(var: Any) -> Node:
            if hasattr(var, "val"):
                return self.source("constant", np.asarray(var.val, var.aval.dtype))
            return env[var]

        for eqn in jaxpr.eqns:
            stack = name_stack(eqn, outer.stack)
            if is_marker(stack) or READ_SCOPE in stack:
                subject = eqn.invars[0] if eqn.invars else None
                if not hasattr(subject, "val") and subject in env:
                    self._note_marker(stack, env[subject])
                continue
            if (id(eqn), outer.place) not in self._places:
                self._places[id(eqn), outer.place] = place_of(eqn, outer.place)
            scope = outer._replace(stack=stack, place=self._places[id(eqn), outer.place])
            made = self._equation(eqn, [read(var) for var in eqn.invars], scope)
            env.update(zip(eqn.outvars, made, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, const: Any) -> Node:
        if id(const) not in self._constants:
            if np.prod(const.shape) > 1:
                node = self.source("weight", const, weight="")
            else:
                node = self.source("constant", const)
            self._constants[id(const)] = const, node
        return self._constants[id(const)][1]

    def _note_marker(self, stack: str, node: Node) -> None:
        """Notes what a marker says of an array: that a module returned it, or a line read it."""
        read = re.search(rf"{READ_SCOPE}(\d+)", stack)
        if read:
            self.reads.append((node, self.nodes[-1], self._lines[int(read[1])]))
        else:
            node.origin.edge = True

    def _equation(self, eqn: Any, inputs: list[Node], at: _Scope) -> Sequence[Node]:
        op = eqn.primitive.name
        self.donates |= any(eqn.params.get("donated_invars", ()))
        if op in _IDENTITIES:
            return inputs
        if op == "scan":
            return self._scan(eqn, inputs, at)
        if op == "while":
            return self._while(eqn.params, inputs, at)
        if op == "cond":
            return self.inline(eqn.params["branches"][int(self._values[inputs[0]])], inputs[1:], at)
        if op == "shard_map":
            return self._shard_map(eqn, inputs, at)
        if at.device and op == "axis_index":
            index = at.device.index_in(eqn.params["axis_name"])
            return [self.source("constant", np.array(index, eqn.outvars[0].aval.dtype))]
        if at.device and op in shards.COLLECTIVES:
            return self._collective(eqn, inputs, at, at.device)
        body = None if op in _WHOLE else body_of(eqn)
        if body:
            return self.inline(body.jaxpr, inputs, at)
        self._note_opaque(eqn, at.stack)
        nodes = []
        for result, var in enumerate(eqn.outvars):
            compute = functools.partial(primitives.compute, eqn, result)
            nodes.append(self._add(op, inputs, compute, var.aval, at, eqn=eqn))
        if op in ("slice", "dynamic_slice") and _is_one_layer(nodes[0]):
            start = eqn.params["start_indices"][0] if op == "slice" else self._values[inputs[1]]
            _mark_layer(nodes[0], int(start))
        return nodes

    def _note_opaque(self, eqn: Any, stack: str) -> None:
        for jaxpr in inner_jaxprs(eqn):
            for inner in getattr(jaxpr, "jaxpr", jaxpr).eqns:
                self.opaque.add(self._path(name_stack(inner, stack)))
        self.opaque.discard(self._path(stack))

    def _scan(self, eqn: Any, inputs: list[Node], at: _Scope) -> list[Node]:
        if "ft_in" in eqn.params:  # Newer JAX keeps the three groups of inputs as a tree.
            fixed, carried, _ = (len(list(group)) for group in eqn.params["ft_in"].unpack())
        else:
            fixed, carried = eqn.params["num_consts"], eqn.params["num_carry"]
        carry, sliced = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        results: dict[int, list[Node]] = {}
        steps = range(eqn.params["length"])
        if eqn.params["reverse"]:
            steps = steps[::-1]
        for step in steps:
            scope = at._replace(step=step if at.step is None else at.step)
            parts = [self._step(whole, step, scope) for whole in sliced]
            made = self.inline(eqn.params["jaxpr"], [*inputs[:fixed], *carry, *parts], scope)
            carry, results[step] = made[:carried], made[carried:]
        return carry + [
            self._add("stack", [results[s][i] for s in sorted(results)], _stack, var.aval, at)
            for i, var in enumerate(eqn.outvars[carried:])
        ]

    def _step(self, whole: Node, step: int, at: _Scope) -> Node:
        if whole.op == "stack" and whole.eqn is None:
            return whole.inputs[step]
        aval = jax.ShapeDtypeStruct(whole.shape[1:], whole.dtype)
        node = self._add("step", [whole], lambda array: array[step, ...], aval, at)
        _mark_layer(node, step)
        return node

    def _while(self, params: Any, inputs: list[Node], at: _Scope) -> list[Node]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, step = inputs[second:], 0
        while True:
            (going,) = self.inline(params["cond_jaxpr"], inputs[:first] + carry, at)
            if not self._values[going].any():
                return carry
            scope = at._replace(step=step if at.step is None else at.step)
            made = self.inline(params["body_jaxpr"], inputs[first:second] + carry, scope)
            if going.shape:  # Under vmap, a lane that has stopped keeps its values.
                pairs = zip(carry, made, strict=True)
                made = [self._add("lanes", [going, *it], _lanes, it[1], scope) for it in pairs]
            carry, step = made, step + 1

    def _shard_map(self, eqn: Any, inputs: list[Node], at: _Scope) -> list[Node]:
        """Adds the body once for each device, and orders the nodes by the collectives between."""
        body = getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"])
        devices = shards.devices(eqn)
        start, made, rounds = len(self.nodes), [], {}
        for device in devices:
            first, parts = len(self.nodes), []
            for whole, spec, var in zip(inputs, eqn.params["in_specs"], body.invars, strict=True):
                if var.aval.shape == whole.shape:
                    parts.append(whole)
                else:
                    take = functools.partial(device.shard_of, spec)
                    parts.append(self._add("shard", [whole], take, var.aval, at))
            made.append(self.inline(eqn.params["jaxpr"], parts, at._replace(device=device)))
            passed, collectives = 0, {node for node, _ in device.collectives}
            for node in self.nodes[first:]:
                if node in collectives:
                    passed += 1
                rounds[node] = passed
        shards.connect(devices)
        self.nodes[start:] = sorted(rounds, key=rounds.__getitem__)
        for index, node in enumerate(self.nodes[start:], start):
            node.index = index
        results = []
        for i, (spec, var) in enumerate(zip(eqn.params["out_specs"], eqn.outvars, strict=True)):
            join = functools.partial(shards.joined, devices, spec, var.aval.shape)
            results.append(self._add("concatenate", [it[i] for it in made], join, var.aval, at))
        return results

    def _collective(
        self, eqn: Any, inputs: list[Node], at: _Scope, device: shards.Device
    ) -> list[Node]:
        op, nodes = eqn.primitive.name, []
        for source, var in zip(inputs, eqn.outvars, strict=True):
            nodes.append(self._add(op, [source], shards.not_connected, var.aval, at))
            device.collectives.append((nodes[-1], eqn))
        return nodes


def _is_one_layer(part: Node) -> bool:
    whole = part.inputs[0]
    return not part.live and part.shape == (1, *whole.shape[1:]) and part.size < whole.size


def _mark_layer(node: Node, layer: int) -> None:
    whole = node.inputs[0].origin
    if whole.weight is not None:
        node.weight, node.layer = whole.weight, layer


def _on_host(array: Any, dtype: Any) -> Any:
    """An array as NumPy's. On a CPU this shares its memory."""
    return np.asarray(array, dtype) if isinstance(dtype, np.dtype) else array


def _stack(*arrays: Any) -> Any:
    stack: Callable[..., Any] = np.stack if isinstance(arrays[0], np.ndarray) else jnp.stack
    return stack([as_numbers(x) if isinstance(x, np.ndarray) else x for x in arrays])


def _lanes(going: Any, old: Any, new: Any) -> Any:
    going = going.reshape(going.shape + (1,) * (new.ndim - going.ndim))
    if isinstance(new, np.ndarray):
        return np.where(going, as_numbers(new), as_numbers(old))
    return jnp.where(going, new, old)


def _refuse(op: str) -> None:
    raise UsageError(f"The model is run, so each {op} needs values, and not only a shape.")
