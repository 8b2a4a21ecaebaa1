"""Turns a JAX model into a `Program`, by inlining its calls and unrolling its loops."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._core.runtime.imports import is_instance
from paramtree._models import closures, function
from paramtree._models.arguments import Inputs, Method
from paramtree._models.bodies import body_of, inner_jaxprs
from paramtree._models.frameworks import pure_module
from paramtree._models.lines import Site, site_of
from paramtree._models.pure_model import PureModel, is_traced, traced_leaves
from paramtree._models.tracing import Trace, is_marker, name_stack, trace_model
from paramtree._running.landmarks import mark_landmarks
from paramtree._running.program import Evaluation, Node, Program, ancestors
from paramtree._running.run import named_arrays
from paramtree._trees.flatten import named_leaves

_IDENTITIES = frozenset(
    ["copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient"]
)
_WHOLE = frozenset(["shard_map", "pallas_call", "custom_linear_solve"])


def program_of(model: Any, inputs: Inputs, method: Method = None) -> Program:
    """Unrolls a model that holds its weights: a bound or stateful module, or a function."""
    if is_instance(model, "flax.linen", "Module") and model.scope is None:
        raise UsageError(f"This {type(model).__name__} has no weights. Pass model.bind(variables).")
    if is_instance(model, "haiku", "Transformed", "TransformedWithState"):
        raise UsageError("This function has no weights. Pass lambda x: f.apply(params, None, x).")
    if pure := pure_module(model, inputs, method):
        return unroll(pure, None if method else model)
    if not callable(model):
        raise UsageError(
            f"A {type(model).__name__} cannot be run. Pass a model with its weights: "
            "model.bind(variables), an NNX or Equinox module, or a function of the inputs."
        )
    if method is not None:
        raise UsageError("A function has no methods. Pass the function to run, without method=.")
    try:
        if pure := closures.pure_model(model, inputs):
            return unroll(pure, model)
    except ParamtreeError:
        raise
    except Exception:  # It needs its weights' values, or fails anyway and will say so below.
        pass
    return unroll(function.pure_model(lambda _, *a, **k: model(*a, **k), {}, inputs), model)


def unroll(model: PureModel, called: Any = None) -> Program:
    """Traces a model, and makes a node for each array that its outputs need.

    The inputs are named after the parameters of the function `called`.
    """
    with jax.default_matmul_precision("highest"):  # Accelerators round more by default.
        trace = trace_model(model)
    builder = _Builder(trace)
    names = collections.defaultdict(list)  # One array may be several leaves.
    for tree in (model.params, *model.state):
        for name, leaf in named_leaves(tree).items():
            names[id(leaf)].append(name)
    given = {id(x): name for name, x in named_arrays(model.inputs, is_traced, called).items()}
    weights = [
        builder.source("weight", leaf, weight=(names[id(leaf)] or [""]).pop(0))
        for leaf in traced_leaves(model.params, model.state)
    ]
    arrays = traced_leaves(model.inputs)
    inputs = [builder.source("input", leaf, live=True) for leaf in arrays]
    results = builder.inline(trace.closed, [*weights, *inputs], _Scope())
    outputs = dict(zip(trace.output_names, results, strict=True))
    nodes = ancestors(results)
    for node in nodes:
        for source in node.inputs:
            source.add_user(node)
    mark_landmarks(nodes, results)
    stacked = {node.inputs[0].origin for node in nodes if node.layer is not None}
    named: dict[str, Node] = {}
    for at, (leaf, node) in enumerate(zip(arrays, inputs, strict=True)):
        name = given.get(id(leaf), str(at))  # One array may be passed twice.
        named[str(at) if name in named else name] = node
    return Program(
        nodes,
        named,
        outputs,
        [node for node in nodes if node.weight is not None and node not in stacked],
        sorted(builder.opaque),
        followed=trace.failure is None,
    )


class _Scope(NamedTuple):
    stack: str = ""
    site: Site | None = None
    step: int | None = None


class _Builder:
    def __init__(self, trace: Trace) -> None:
        self.opaque: set[str] = set()
        self._trace, self._count = trace, 0
        self._values = Evaluation()  # Only for the conditions of `cond` and `while`.

    def source(self, op: str, array: Any, **fields: Any) -> Node:
        if isinstance(array, jax.ShapeDtypeStruct):
            make: Callable[[], Any] = functools.partial(_refuse_abstract, op)
            return self._add(op, (), make, array, _Scope(), **fields)
        return self._add(op, (), lambda: jnp.asarray(array), jax.typeof(array), _Scope(), **fields)

    def _add(
        self, op: str, inputs: Sequence[Node], compute: Any, aval: Any, at: _Scope, **fields: Any
    ) -> Node:
        self._count += 1
        fields.setdefault("live", any(source.live for source in inputs))
        place = self._trace.path(at.stack), at.step, at.site
        return Node(self._count, op, (*inputs,), compute, aval.shape, aval.dtype, *place, **fields)

    def inline(self, jaxpr: Any, arguments: Sequence[Node], outer: _Scope) -> list[Node]:
        """Adds the nodes of a jaxpr, closed or not, and returns those of its results."""
        constants = [
            self.source("weight", const, weight="") if np.size(const) > 1 else self._scalar(const)
            for const in getattr(jaxpr, "consts", ())
        ]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(var: Any) -> Node:
            return (
                self._scalar(np.asarray(var.val, var.aval.dtype)) if _is_literal(var) else env[var]
            )

        for eqn in jaxpr.eqns:
            stack, inputs = name_stack(eqn, outer.stack), [read(var) for var in eqn.invars]
            if is_marker(stack) and eqn.primitive.name == "eq":
                inputs[0].origin.edge = True
            scope = _Scope(stack, site_of(eqn, outer.site), outer.step)
            env.update(zip(eqn.outvars, self._equation(eqn, inputs, scope), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _scalar(self, array: Any) -> Node:
        return self.source("constant", array)

    def _equation(self, eqn: Any, inputs: list[Node], at: _Scope) -> Sequence[Node]:
        op = eqn.primitive.name
        if op in _IDENTITIES:
            return inputs
        if op == "scan":
            return self._scan(eqn, inputs, at)
        if op == "while":
            return self._while(eqn.params, inputs, at)
        if op == "cond":
            return self.inline(eqn.params["branches"][int(self._values[inputs[0]])], inputs[1:], at)
        if op not in _WHOLE and (body := body_of(eqn)):
            return self.inline(body.jaxpr, inputs, at)
        self._note_opaque(eqn, at.stack)
        nodes = [
            self._add(op, inputs, functools.partial(bind, eqn, result), var.aval, at, eqn=eqn)
            for result, var in enumerate(eqn.outvars)
        ]
        if op in ("slice", "dynamic_slice") and _is_one_layer(nodes[0]):
            start = eqn.params["start_indices"][0] if op == "slice" else self._values[inputs[1]]
            _mark_layer(nodes[0], int(start))
        return nodes

    def _note_opaque(self, eqn: Any, stack: str) -> None:
        for jaxpr in inner_jaxprs(eqn):
            for inner in getattr(jaxpr, "jaxpr", jaxpr).eqns:
                self.opaque.add(self._trace.path(name_stack(inner, stack)))
        self.opaque.discard(self._trace.path(stack))

    def _scan(self, eqn: Any, inputs: list[Node], at: _Scope) -> list[Node]:
        if "ft_in" in eqn.params:  # Newer JAX keeps the three groups of inputs as a tree.
            fixed, carried, _ = (len(list(group)) for group in eqn.params["ft_in"].unpack())
        else:
            fixed, carried = eqn.params["num_consts"], eqn.params["num_carry"]
        carry, sliced = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        results: dict[int, list[Node]] = {}
        for step in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
            scope = at._replace(step=step if at.step is None else at.step)
            parts = [self._step(whole, step, scope) for whole in sliced]
            made = self.inline(eqn.params["jaxpr"], [*inputs[:fixed], *carry, *parts], scope)
            carry, results[step] = made[:carried], made[carried:]
        return carry + [
            self._add("stack", [results[s][i] for s in sorted(results)], _stack, var.aval, at)
            for i, var in enumerate(eqn.outvars[carried:])
        ]

    def _step(self, whole: Node, step: int, at: _Scope) -> Node:
        aval = jax.ShapeDtypeStruct(whole.shape[1:], whole.dtype)
        node = self._add("step", [whole], lambda array: _take(array, step), aval, at)
        _mark_layer(node, step)
        return node

    def _while(self, params: Any, inputs: list[Node], at: _Scope) -> list[Node]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, step = inputs[second:], 0
        while self._values[self.inline(params["cond_jaxpr"], inputs[:first] + carry, at)[0]].any():
            scope = at._replace(step=step if at.step is None else at.step)
            carry = self.inline(params["body_jaxpr"], inputs[first:second] + carry, scope)
            step += 1
        return carry


def bind(eqn: Any, result: int, *arrays: Any, **other_params: Any) -> Any:
    """Computes one result of an equation, with other parameters if they are given."""
    params = eqn.primitive.get_bind_params(eqn.params | other_params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # Before JAX 0.10.
    made = eqn.primitive.bind(*functions, *arrays, **params)
    return made[result] if eqn.primitive.multiple_results else made


def _is_literal(var: Any) -> bool:
    return hasattr(var, "val")


def _is_one_layer(part: Node) -> bool:
    whole = part.inputs[0]
    return not part.live and part.shape == (1, *whole.shape[1:]) and part.size < whole.size


def _mark_layer(node: Node, layer: int) -> None:
    if (name := node.inputs[0].origin.weight) is not None:
        node.weight, node.layer = name, layer


@jax.jit
def _take(array: Any, step: int) -> Any:
    return array[step]


def _stack(*arrays: Any) -> Any:
    return jnp.stack(arrays)


def _refuse_abstract(op: str) -> None:
    raise UsageError(f"The model is run, so each {op} needs values, and not only a shape.")
