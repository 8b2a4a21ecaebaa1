"""Runs a reference of any framework once, and keeps its values."""

import functools
from collections.abc import Callable
from typing import Any

from paramtree._core.leaves.dtypes import Array
from paramtree._models import closures
from paramtree._models.arguments import Inputs, Method
from paramtree._running.program import REARRANGING, Evaluation, Node, Program, stream
from paramtree._running.rounding import narrowest
from paramtree._running.run import Parameter, Run, Source, Value, as_numbers, keep
from paramtree._running.unrolling import program_of


def capture(model: Any, inputs: Inputs, method: Method = None) -> Run:
    """Runs a PyTorch module, or a JAX model that holds its weights. Neither is changed."""
    if (module := closures.pytorch_module(model)) is not None:
        from paramtree._running.pytorch.capture import capture_module

        if module is not model:  # The module is followed in place, so the function can be kept.
            return capture_module(module, inputs, lambda _, *args, **kwargs: model(*args, **kwargs))
        return capture_module(module, inputs, method)
    return _capture_program(program_of(model, inputs, method))


def _weight_name(node: Node) -> str:
    """A weight's name, with its layer if it is part of a stack."""
    name = node.weight or f"array {list(node.shape)} #{node.index}"
    return name if node.layer is None else f"{name}[{node.layer}]"


def read_weight(node: Node) -> Array:
    return as_numbers(Evaluation()[node])


def precision_of(program: Program) -> str:
    """The narrowest floating-point dtype among a program's weights and live arrays."""
    nodes = (n for n in program.nodes if n.is_float and (n.live or n.weight is not None))
    return narrowest({node.dtype.name for node in nodes})


def _capture_program(program: Program) -> Run:
    values: list[Value] = []
    sources: dict[Node, Source] = {}
    parameters: dict[str, Parameter] = {}
    inputs, outputs = {}, {}
    for name, node in program.inputs.items():
        sources[node] = Source(live=True)
        if node.has_numbers:
            inputs[name] = len(values)
            sources[node] = keep(values, as_numbers(node.compute()), "", "input", sources[node])
    for node in program.weights:
        if node.is_float and node.size:
            read: Callable[[], Array] = functools.partial(read_weight, node)
            name = _weight_name(node)
            parameters[name] = Parameter.of(name, read)
            sources[node] = Source(parameters=frozenset([name]))
    returned = set(program.outputs.values())
    for node, array in stream(program.nodes):
        if node not in sources:
            source = Source.joined(sources[parent] for parent in node.inputs)
            source = source._replace(random=source.random or node.op == "random_bits")
            if node.op == "constant" and node.is_float and node.size == 1:
                source = Source(constants=frozenset([as_numbers(array).item()]))
            if node.landmark and node.op not in (*REARRANGING, "input"):
                count = len(values)
                source = keep(values, as_numbers(array), node.module, node.op, source)
                for value in values[count:]:
                    value.edge = node.edge
            sources[node] = source
        if node in returned:
            outputs[node] = sources[node].value(-1, as_numbers(array), node.origin.module, "output")
    named = {name: outputs[node] for name, node in program.outputs.items()}
    return Run(values, inputs, named, parameters, precision_of(program))
