"""`verify` and `record`: compare a port with its reference, now or from a stored run."""

import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import NUMBER, prefixes
from paramtree._core.runtime.imports import is_instance
from paramtree._core.runtime.progress import progress
from paramtree._models.arguments import Inputs, taken_by
from paramtree._models.frameworks import is_pytorch
from paramtree._running import recording
from paramtree._running.capture import capture
from paramtree._running.pairing import Pairing
from paramtree._running.program import Program
from paramtree._running.run import Run
from paramtree._running.unrolling import program_of
from paramtree._sources import is_path
from paramtree._verify import outputs
from paramtree._verify.report import Agreement, Fault, Verification
from paramtree._verify.walk import Divergence, Walk


def verify(
    port: Any,
    reference: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: str | Callable[..., Any] | None = None,
    reference_inputs: Any = None,
    reference_kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
) -> Verification:
    """Runs a port and its reference on the same inputs, and finds each place where they part.

    Values are paired by being equal, so the two need no names, layouts or structure in common.
    Neither model is changed.

    Args:
        port: A JAX model with its weights: `model.bind(variables)`, an NNX or Equinox module, or a
            function of the inputs, such as `lambda x: f.apply(params, None, x)` for Haiku.
        reference: One of those, a `torch.nn.Module`, or a recording from `record` or its path.
        *inputs: The port's positional arguments. One small batch is enough.
        kwargs: Its keyword arguments, such as `{"train": False}`.
        method: What to run of the port instead of `__call__`: a name, or a function of the module
            and the inputs. If the reference has a method of the same name, that is run too.
        reference_inputs: The reference's positional arguments, if they differ, as with NCHW images
            for NHWC. PyTorch gets arrays as tensors.
        reference_kwargs: The reference's keyword arguments. By default it gets those of `kwargs`
            that it takes.
        rtol: The relative L2 error to accept in the outputs and in each value. By default, only
            what rounding explains is accepted.

    Returns:
        A report that prints the faults. It is true, as is its `ok`, if there are none and the
        outputs agree.

    Examples:
        >>> import flax.linen as nn, jax, paramtree as pt
        >>> x = jax.random.normal(jax.random.key(0), (4, 8))
        >>> reference = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(2)])
        >>> port = nn.Sequential([nn.Dense(16), nn.silu, nn.Dense(2)])
        >>> variables = reference.init(jax.random.key(1), x)
        >>> report = pt.verify(port.bind(variables), reference.bind(variables), x)
        >>> report.ok, report.faults[0].cause
        (False, 'The port has SiLU, and the reference ReLU.')
    """
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 <= float(rtol) < 1):
        raise UsageError(f"rtol is a relative error from 0 up to 1, such as 1e-4, not {rtol!r}.")
    if is_pytorch(port):
        raise UsageError(
            "The port is the JAX model, and comes first: verify(port, torch_model, x)."
        )
    given = _inputs(inputs, kwargs)
    if any(is_instance(leaf, "torch", "Tensor") for leaf in jax.tree.leaves(tuple(given))):
        raise UsageError("The port takes arrays: pass x.numpy(). PyTorch gets them as tensors.")
    program = program_of(port, given, method)
    if not program.outputs:
        raise UsageError("The port returns no arrays, so there is nothing to compare.")
    name = method if isinstance(method, str) else getattr(method, "__name__", "")
    shared = name if name != "__call__" and hasattr(type(reference), name) else None
    run = reference_run(reference, given, reference_inputs, reference_kwargs, shared)
    return compare(program, run, rtol)


def record(
    model: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: str | Callable[..., Any] | None = None,
) -> Checkpoint:
    """Runs a reference once, and returns its values as a checkpoint that `verify` takes for it.

    `save` stores it in any format. Verifying against it needs neither the model nor PyTorch.

    Args:
        model: A `torch.nn.Module`, or a JAX model with its weights, as in `verify`.
        *inputs: Its positional arguments. They are recorded too.
        kwargs: Its keyword arguments.
        method: What to run instead of `__call__`: a name, or a function of the module and inputs.

    Examples:
        >>> import jax.numpy as jnp, paramtree as pt
        >>> x = jnp.arange(8.0)
        >>> pt.save("run.safetensors", pt.record(jnp.square, x))
        >>> pt.verify(lambda x: x * x, "run.safetensors", x).ok
        True
    """
    return recording.to_checkpoint(capture(model, _inputs(inputs, kwargs), method))


def reference_run(
    reference: Any,
    inputs: Inputs,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    method: str | None = None,
) -> Run:
    """Runs a reference on its own `args` and `kwargs` or else on `inputs`, or reads its run."""
    if is_path(reference) or isinstance(reference, Mapping):
        if args is not None or kwargs is not None:
            raise UsageError(
                "A recording has its own inputs. Leave out reference_inputs and reference_kwargs."
            )
        return recording.read_run(reference)
    if args is not None and not isinstance(args, tuple | list):
        args = (args,)
    if kwargs is None:
        called = method or ("forward" if is_pytorch(reference) else "")
        kwargs = taken_by(getattr(reference, called, reference), inputs.kwargs)
    try:
        return capture(reference, _inputs(inputs.args if args is None else args, kwargs), method)
    except Exception as error:
        if "Tracer" in f"{type(error).__name__} {error}":
            error.add_note(
                "The reference was traced as a JAX function. Write NumPy code with jax.numpy, and "
                "put PyTorch code in a torch.nn.Module."
            )
        elif not isinstance(error, UsageError):
            error.add_note(
                "The reference raised this. If it takes other arguments than the port, such as "
                "NCHW images for NHWC, pass them as reference_inputs and reference_kwargs."
            )
        raise


def compare(program: Program, run: Run, rtol: float | None = None) -> Verification:
    """Compares a port with a reference's run."""
    pairing = Pairing(program, run, rtol)
    with progress("Verifying", 2 * sum(node.nbytes for node in program.nodes)) as advance:
        arrays = outputs.plain_run(pairing, advance)
        paired = outputs.pair_outputs(pairing, arrays)
        walk = Walk(pairing, paired)
        walk.run(advance)
        errors = [pairing.error(it.array, it.match) for it in paired]
        agree = bool(paired) and all(
            outputs.is_rounding(pairing, output, error) if rtol is None else error <= rtol
            for output, error in zip(paired, errors, strict=True)
        )
    # An output that both name, but in different sizes, could not be paired and is surely wrong.
    if agree and any(name in run.outputs for name in set(arrays) - {it.name for it in paired}):
        agree, errors = False, []
    found = [it for it in walk.divergences if it.confirmed or not agree]
    found.sort(key=lambda it: it.cause.node.index)
    modules = _agreements(walk)
    faulty = [node.module for it in found for node in (it.node, it.cause.node)]
    notes = outputs.notes(pairing, arrays, paired)
    if not agree:
        notes += _inputs_of_other_sizes(program, run)
    if not program.followed:
        notes.append("The calls of the port's modules could not be followed, so none is named.")
    return Verification(
        ok=agree and not found,
        error=max(errors, default=None),
        faults=_distinct(map(_fault, found)),
        unchecked=_unchecked(program, [*modules, *faulty]),
        modules=modules,
        precision=pairing.precision,
        notes=notes,
        _outputs_agree=agree,
    )


def _inputs(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Inputs:
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"Keyword arguments are given as a dict, not as {kwargs!r}.")
    return Inputs(tuple(args), dict(kwargs or {}))


def _inputs_of_other_sizes(program: Program, run: Run) -> list[str]:
    ours = [node.shape for node in program.inputs.values()]
    theirs = [run.values[at].array.shape for at in run.inputs.values()]
    if len(ours) != len(theirs) or sorted(map(math.prod, ours)) == sorted(map(math.prod, theirs)):
        return []
    shown = [", ".join(str(list(shape)) for shape in side) for side in (ours, theirs)]
    return [f"The inputs differ in size: the port got {shown[0]}, and the reference {shown[1]}."]


def _fault(divergence: Divergence) -> Fault:
    _, value, error, cause, _ = divergence
    node = cause.node
    line = str(node.site) if node.site else None
    module = node.module if cause.module is None else cause.module
    theirs = value.module if value else None
    kind = cause.kind or cause.text or NUMBER.sub("", module)
    return Fault(module, node.step, line, theirs, error, cause.text, cause.rules, cause.facts, kind)


def _distinct(faults: Iterable[Fault]) -> list[Fault]:
    """Joins faults that are one mistake, as when a line is wrong for both queries and keys."""
    first: dict[tuple[Any, ...], Fault] = {}
    for fault in faults:
        key = fault.module, fault.step, fault.line, fault.cause, _layer(fault.reference_module)
        known = first.setdefault(key, fault)
        first[key] = dataclasses.replace(
            known, rules=list(dict.fromkeys([*known.rules, *fault.rules]))
        )
    return list(first.values())


def _layer(module: str | None) -> tuple[str, ...]:
    """The numbers in a module's name, which tell layers apart if the port has no modules."""
    return tuple(NUMBER.findall(module or ""))


def _agreements(walk: Walk) -> dict[str, Agreement]:
    errors = collections.defaultdict(list)
    for node, error in walk.errors.items():
        if node.op != "input":
            errors[node.module].append(error)
    return {module: Agreement(len(them), float(max(them))) for module, them in errors.items()}


def _unchecked(program: Program, compared: Iterable[str]) -> list[str]:
    """The modules that compute from the inputs, with no compared module inside them."""
    covered = {"", *(path for module in compared for path in (module, *prefixes(module)))}
    nodes = (n for n in program.nodes if n.live and n.is_float)
    working = [node.module for node in nodes if node.computes]
    return [
        module for module in dict.fromkeys([*working, *program.opaque]) if module not in covered
    ]
