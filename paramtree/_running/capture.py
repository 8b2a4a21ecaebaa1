"""Runs a reference of any framework once, and keeps its values."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._core.errors import ParamtreeError
from paramtree._models import closures
from paramtree._models.arguments import Inputs, Method
from paramtree._running.arrays import (
    as_numbers,
    is_float,
    is_narrow,
    narrowest,
    relative_error,
    sample_of,
)
from paramtree._running.calling import JaxModel
from paramtree._running.primitives import CannotFollowError, summary
from paramtree._running.program import Evaluation, Node, Program, ancestors, of_kind, stream
from paramtree._running.run import Cotangents, Held, Parameter, Run, Value
from paramtree._running.shelf import Shelf, Source
from paramtree._running.steps import step_of
from paramtree._running.unrolling import unroll
from paramtree._running.weights import read_weight
from paramtree._running.widening import Literals

_FOLLOWED = 1e-3
"""If the evaluation here is further than this from a real call, its values are not the model's."""


def capture(
    model: Any, inputs: Inputs, method: Method = None, cotangents: Cotangents | None = None
) -> Run:
    """Runs a PyTorch module or function, or a JAX model that holds its weights.

    The model is left as it was. With `cotangents`, it is differentiated too.
    """
    if closures.uses_pytorch(model):
        from paramtree._running.pytorch.capture import capture_pytorch

        return capture_pytorch(model, inputs, method, cotangents)
    jax_model = JaxModel.of(model, inputs, method)
    run = _capture(jax_model)
    if cotangents is None:
        return run
    chosen = cotangents(run)
    run = _capture(jax_model.backward({f"output/{name}": x for name, x in chosen.items()}))
    kept = {name: run.values[run.inputs[f"cotangent/output/{name}"]] for name in chosen}
    inputs_alone = {name: at for name, at in run.inputs.items() if "cotangent/" not in name}
    return dataclasses.replace(run, inputs=inputs_alone, cotangents=kept)


def program_and_results(model: JaxModel) -> tuple[Program | None, dict[str, Any], str]:
    """Unrolls a model and calls it. If only the call works, also says why the rest does not."""
    try:
        program = unroll(model)
    except ParamtreeError:
        raise
    except Exception as error:
        why = summary(error)
    else:
        results = model.call(donates=program.donates)
        numbers = [name for name in results if name.startswith("number/")]
        return program, {name: results[name] for name in (*program.results, *numbers)}, ""
    return None, model.call_untraceable(), why


def _capture(model: JaxModel) -> Run:
    program, real, why = program_and_results(model)
    numbers = {name: it.item() for name, it in of_kind("number", real).items()}
    return dataclasses.replace(_run_of(model, program, real, why), numbers=numbers)


def _run_of(model: JaxModel, program: Program | None, real: Mapping[str, Any], why: str) -> Run:
    if program is None:
        return _from_outside(model, real, why)
    try:
        run, results = _Keeper(program, model).run(real)
    except CannotFollowError as failure:
        return _from_outside(model, real, str(failure))
    errors = [
        relative_error(as_numbers(array), results[name].array)
        for name, array in real.items()
        if name.startswith("output/") and is_float(array.dtype)
    ]
    error = max(filter(math.isfinite, errors), default=0.0)
    if is_narrow(jnp.dtype(run.precision)):
        return dataclasses.replace(run, rounding=error)
    if error <= _FOLLOWED:
        return run
    return _from_outside(model, real, f"its outputs came out {error:.0e} from those of a real call")


def _from_outside(model: JaxModel, real: Mapping[str, Any], why: str) -> Run:
    """A run that has only a model's inputs and outputs, and its changes of weights."""
    shelf, inputs = Shelf(), {}
    for source in model.sources:
        if source.kind in ("input", "cotangent") and isinstance(source.array.dtype, np.dtype):
            for at in shelf.keep_input(as_numbers(source.array)).parents:
                inputs[source.name] = at
    outputs = {
        name: shelf.value(as_numbers(array), Source(live=True), "", "output", "forward")
        for name, array in of_kind("output", real).items()
    }
    held = []
    for source in (it for it in model.sources if it.result in real):
        new, old = as_numbers(real[source.result]), as_numbers(source.array)
        if is_float(old.dtype) and new.shape == old.shape and (new != old).any():
            change = shelf.value(new - old, Source(), "", "change", "update")
            read, dtype = functools.partial(np.asarray, old), source.array.dtype.name
            weight = Parameter(source.name, old.shape, sample_of(old), dtype, read=read)
            held.append(Held(source.name, "change", change, weight, exact=False, lasts=True))
    precision = narrowest(it.dtype.name for it in real.values() if is_float(it.dtype))
    gap = f"The reference could not be followed inside ({why}), so only its outputs are compared."
    return Run(shelf.values, inputs, outputs, {}, precision, held=held, widened=False, gaps=[gap])


class _Keeper:
    """Evaluates a program, and keeps what another implementation may compute too."""

    def __init__(self, program: Program, model: JaxModel) -> None:
        self._program, self._shelf = program, Shelf()
        self._sources: dict[Node, Source] = {}
        self._numbers = Evaluation()
        self._frozen = {it.name for it in model.sources if it.kind == "state"}

    def run(self, real: Mapping[str, Any]) -> tuple[Run, dict[str, Value]]:
        """Returns the run, and its results as they were evaluated here."""
        program, shelf = self._program, self._shelf
        Literals(program)  # This gives a GELU back its constants.
        inputs = {}
        for name, node in program.inputs.items():
            self._sources[node] = Source(live=True)
            if node.has_numbers:
                self._sources[node] = shelf.keep_input(read_weight(node), node.phase)
                for at in self._sources[node].parents:
                    inputs[name] = at
                    shelf.values[at].cast_to = node.dtype.name if is_narrow(node.dtype) else None
        parameters = {it: self._parameter(it) for it in program.weights if it.is_float and it.size}
        for node, parameter in parameters.items():
            self._sources[node] = Source(parameters=frozenset([parameter.name]))
        sums = [it for change in program.changes.values() for it in (change.node, *change.earlier)]
        made = dict.fromkeys([*program.results.values(), *sums])
        values: dict[Node, Value] = {}
        for node, array in stream(program.nodes):
            if node not in self._sources:
                self._sources[node] = self._source(node, array)
            if node in made:
                where = node.origin.module, "output", node.phase
                values[node] = shelf.value(as_numbers(array), self._sources[node], *where)
        results = {name: values[node] for name, node in program.results.items()}
        used = [it for it in program.nodes if it.is_float and (it.live or it in parameters)]
        precision = narrowest({node.dtype.name for node in used})
        outputs, held = {}, []
        read = {node.weight for node in ancestors(program.outputs.values())}
        for name, value in results.items():
            kind, _, short = name.partition("/")
            if not is_narrow(jnp.dtype(precision)):
                value = value.with_array(as_numbers(real[name]))
            change = program.changes.get(name)
            if change:
                total, weight = values[change.node], self._parameter(change.before)
                earlier = [values[it] for it in change.earlier]
                held.append(Held(short, "change", total, weight, change.exact, earlier, True))
            elif kind == "output":
                outputs[short] = value
            elif kind == "gradient":
                held.append(Held(short, kind, value, self._parameter(program.owners[name])))
            else:
                held.append(Held(short, "state", value, lasts=short in read))
        named = {it.name: it for it in parameters.values()}
        for node in program.replaced.values():  # The weights of an NNX module that is an argument.
            if node.op == "input" and node.is_float and node.size:
                parameter = self._parameter(node)
                named[parameter.name] = parameter
        working = program.working_dtype()
        run = Run(shelf.values, inputs, outputs, named, precision, held=held, working=working)
        return run, results

    def _parameter(self, node: Node) -> Parameter:
        inputs = {it: f"input/{name}" for name, it in self._program.inputs.items()}
        name = node.weight or inputs.get(node) or f"array {list(node.shape)} #{node.index}"
        if node.layer is not None:
            name += f"[{node.layer}]"
        role = "buffer" if node.weight in self._frozen else "trained"
        sample, read = sample_of(Evaluation()[node]), functools.partial(read_weight, node)
        return Parameter(name, node.shape, sample, node.dtype.name, role, read)

    def _source(self, node: Node, array: Any) -> Source:
        source = Source.joined([self._sources[parent] for parent in node.inputs])
        if node.op == "constant" and node.is_float and node.size == 1:
            return Source(constants=frozenset([as_numbers(array).item()]))
        if node.op == "random_bits":
            source = source._replace(random=True)
        kept = self._shelf.value_of(source, node.size) if node.rearranges else None
        if kept and node.op == "convert_element_type" and is_narrow(node.dtype):
            kept.cast_to = node.dtype.name
        if kept and node.op == "stop_gradient" and not node.place.function:
            kept.stopped_at = str(node.site)
        if node.inputs and node.op not in ("return", "change") and (node.live or node.size > 1):
            source = source.after(step_of(node, self._numbers))
        if node.op == "reshape" and node.phase == "forward":
            weighted = (user for user in node.users if user.is_product)
            if any(not operand.live for user in weighted for operand in user.inputs):
                self._shelf.keep_operand(lambda: as_numbers(array), source, node.module)
        if node.comparable:
            source = self._shelf.keep(as_numbers(array), source, node.module, node.op, node.phase)
            kept = self._shelf.value_of(source, node.size)
            if kept:
                kept.edge |= node.edge
        return source
