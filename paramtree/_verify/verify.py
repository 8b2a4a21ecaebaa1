"""`verify` and `record`: compare a port with its reference, now or from a stored run."""

import contextlib
import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.dtypes import Array
from paramtree._core.names.patterns import Patterns
from paramtree._core.runtime.collector import collecting_rarely
from paramtree._core.runtime.imports import is_instance
from paramtree._models.arguments import Inputs, taken_by
from paramtree._models.closures import uses_pytorch
from paramtree._models.frameworks import is_pytorch
from paramtree._running import recording
from paramtree._running.calling import JaxModel
from paramtree._running.capture import capture
from paramtree._running.padding import Padding
from paramtree._running.run import Cotangents, Run
from paramtree._sources import is_path, opened
from paramtree._verify.caches import CACHE
from paramtree._verify.comparing import Port, compare
from paramtree._verify.report import Verification


def verify(
    port: Any,
    reference: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: str | Callable[..., Any] | None = None,
    reference_inputs: Any = None,
    reference_kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    grad: bool = False,
    ignore: Patterns = (),
    padding: Any = None,
) -> Verification:
    """Runs a port and its reference on the same inputs, and finds each place where they part.

    Values are paired by being equal, so the two need no names, layouts or structure in common.
    Either may be a training step. What a side changes in place counts as its output, and is put
    back afterwards.

    Args:
        port: A JAX model with its weights: `model.bind(variables)`, an NNX, Equinox or Keras model,
            or a function of the inputs, such as `lambda x: f.apply(params, None, x)` for Haiku.
        reference: One of those, a `torch.nn.Module`, a function that uses PyTorch, or a recording
            from `record` or its path.
        *inputs: The port's positional arguments. One small batch is enough.
        kwargs: Its keyword arguments, such as `{"train": False}`.
        method: What to run of the port instead of `__call__`: a name, or a function of the module
            and the inputs. If the reference has a method of the same name, that is run too.
        reference_inputs: The reference's positional arguments, if they differ, as with NCHW images
            for NHWC. PyTorch gets arrays as tensors.
        reference_kwargs: The reference's keyword arguments. By default it gets those of `kwargs`
            that it takes.
        rtol: The relative L2 error to accept in the outputs and in each value. By default, only
            what rounding explains is accepted. Integers are exact in any case.
        grad: Whether to pull one seeded cotangent back through both, and compare the gradients of
            every weight and floating-point input.
        ignore: Patterns for the outputs, state or gradients to leave out, by either side's names.
        padding: A mask over the outputs' leading axes, true where they count. By default it is the
            input named `attention_mask`, if there is one.

    Returns:
        A report that prints the faults. Its `verdict` is `"agrees"`, `"differs"` or
        `"inconclusive"`. It is true, as is its `ok`, only for the first.

    Examples:
        >>> import flax.linen as nn, jax, paramtree as pt
        >>> x = jax.random.normal(jax.random.key(0), (4, 8))
        >>> reference = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(2)])
        >>> port = nn.Sequential([nn.Dense(16), nn.silu, nn.Dense(2)])
        >>> variables = reference.init(jax.random.key(1), x)
        >>> report = pt.verify(port.bind(variables), reference.bind(variables), x)
        >>> report.verdict, report.faults[0].cause
        ('differs', 'The port has SiLU, and the reference ReLU.')
    """
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 <= float(rtol) < 1):
        raise UsageError(f"rtol is a relative error from 0 up to 1, such as 1e-4, not {rtol!r}.")
    if is_pytorch(port):
        raise UsageError(
            "The port is the JAX model, and comes first: verify(port, torch_model, x)."
        )
    given = as_inputs(inputs, kwargs)
    if any(is_instance(leaf, "torch", "Tensor") for leaf in jax.tree.leaves(tuple(given))):
        raise UsageError("The port takes arrays: pass x.numpy(). PyTorch gets them as tensors.")

    def for_paired_outputs(run: Run) -> dict[str, Array]:
        counted: dict[str, Array | None] = {}
        for output in called.paired(run, ignore, padding)[0].outputs:
            name = output.reference_name
            if output.kind == "output" and name is not None and not CACHE.search(name):
                counted[name] = output.match.counted_in_value()
        return _seeded(run, counted)

    theirs = reference_inputs, reference_kwargs, method, for_paired_outputs if grad else None
    with collecting_rarely():
        called = Port(JaxModel.of(port, given, method))
        with reference_run(reference, given, *theirs) as run:
            return compare(called, run, rtol=rtol, ignore=ignore, padding=padding, grad=grad)


def record(
    model: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: str | Callable[..., Any] | None = None,
    grad: bool = False,
) -> Checkpoint:
    """Runs a reference once, and returns its values as a checkpoint that `verify` takes for it.

    `save` stores it in any format. Verifying against it needs neither the model nor PyTorch.

    Args:
        model: A PyTorch module or function, or a JAX model with its weights, as in `verify`.
        *inputs: Its positional arguments. They are recorded too.
        kwargs: Its keyword arguments.
        method: What to run instead of `__call__`: a name, or a function of the module and inputs.
        grad: Whether to record gradients too, for `verify(..., grad=True)`. They are those of the
            outputs that no other output is made from.

    Examples:
        >>> import jax.numpy as jnp, paramtree as pt
        >>> x = jnp.arange(8.0)
        >>> pt.save("run.safetensors", pt.record(jnp.square, x))
        >>> pt.verify(lambda x: x * x, "run.safetensors", x).ok
        True
    """
    run = capture(model, as_inputs(inputs, kwargs), method, _for_last_outputs if grad else None)
    return recording.to_checkpoint(run)


def _for_last_outputs(run: Run) -> dict[str, Array]:
    """Cotangents for the outputs that any port has: not a cache, nor features beside their head."""
    used = {at for value in run.values for at in value.parents}
    names = [name for name in run.outputs if not CACHE.search(name)]
    floats = [name for name in names if run.outputs[name].read().dtype.kind == "f"]
    last = [name for name in floats if not used.issuperset(run.outputs[name].parents)]
    mask = Padding(run)
    return _seeded(run, {it: mask.over_output(it, run.outputs[it].shape) for it in last or floats})


def _seeded(run: Run, counted: Mapping[str, Array | None]) -> dict[str, Array]:
    """Seeded noise for some outputs, with zeros where they do not count or are masked."""
    chosen = {}
    for name, mask in counted.items():
        array, rng = run.outputs[name].array, np.random.default_rng(zlib.crc32(name.encode()))
        if array.dtype.kind == "f":
            is_counted = np.isfinite(array) if mask is None else np.isfinite(array) & mask
            chosen[name] = np.where(is_counted, rng.standard_normal(array.shape, np.float32), 0)
    return chosen


@contextlib.contextmanager
def reference_run(
    reference: Any,
    inputs: Inputs,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    method: str | Callable[..., Any] | None = None,
    pulled: Cotangents | None = None,
) -> Iterator[Run]:
    """Runs a reference on its own `args` and `kwargs` or else on `inputs`, or opens its recording.

    `method` is the port's, which is run if the reference has one of that name.
    """
    if is_path(reference) or isinstance(reference, Mapping):
        if args is not None or kwargs is not None:
            raise UsageError(
                "A recording has its own inputs. Leave out reference_inputs and reference_kwargs."
            )
        with opened(reference, "the reference") as checkpoint:
            run = recording.read_run(checkpoint)
            if pulled and not run.cotangents:
                raise UsageError("The recording has no gradients. Record it again with grad=True.")
            yield run
        return
    name = method if isinstance(method, str) else getattr(method, "__name__", "")
    shared = name if name != "__call__" and hasattr(type(reference), name) else None
    if args is None:
        args = inputs.args
    elif not isinstance(args, tuple | list):
        args = (args,)
    if kwargs is None:
        called = shared or ("forward" if is_pytorch(reference) else "")
        kwargs = taken_by(getattr(reference, called, reference), inputs.kwargs)
    is_taken_for_jax = not uses_pytorch(reference)  # Asked first, since a run may fill a cache.
    try:
        run = capture(reference, as_inputs(args, kwargs), shared, pulled)
    except ParamtreeError:
        raise
    except Exception as error:
        hint = (
            "If it takes other arguments than the port, such as NCHW images for NHWC, pass them "
            "as reference_inputs and reference_kwargs."
        )
        if is_taken_for_jax and "Tensor" in str(error):
            hint = (
                "It was run as JAX, since no PyTorch was found in what it refers to. Get its model "
                "and optimizer first, and pass a function that uses those variables."
            )
        error.add_note(f"The reference raised this. {hint}")
        raise
    yield run


def as_inputs(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Inputs:
    """Checks a user's arguments for a model."""
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"Keyword arguments are given as a dict, not as {kwargs!r}.")
    return Inputs(tuple(args), dict(kwargs or {}))
