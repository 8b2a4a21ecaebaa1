"""Runs a PyTorch module or function on its own tensors, widened, and puts back what it changed."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook as after_steps
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_steps
from torch.utils._pytree import tree_map, tree_map_only

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import sample_positions
from paramtree._models import closures
from paramtree._models.arguments import Inputs, Method, bound_method, named_arrays
from paramtree._models.outputs import is_number, named_outputs
from paramtree._models.pytorch.observer import ONE_RUN, as_tensors, unfused_kernels
from paramtree._running.arrays import LARGE, commonest, narrowest, relative_error
from paramtree._running.pytorch.keeper import (
    Guard,
    Keeper,
    address,
    dtype_name,
    numbers,
    tensors_in,
)
from paramtree._running.pytorch.state import State
from paramtree._running.pytorch.widening import is_narrow, widen_in_place, widened
from paramtree._running.run import Cotangents, Held, Parameter, Run, Value

_UNSHOWN_SETTINGS = ("params", "foreach", "fused", "capturable", "differentiable", "param_names")


def capture_pytorch(
    model: Any, inputs: Inputs, method: Method, cotangents: Cotangents | None
) -> Run:
    """Runs a reference where its tensors are. If it has narrow dtypes, it also runs as it is."""
    is_module = isinstance(model, torch.nn.Module)
    function = bound_method(model, method) if is_module else model
    state = State([model] if is_module else closures.reached_by(model), tuple(inputs))
    _require_values(state.tensors())
    reference = _Reference(function, model.forward if is_module and not method else function, state)
    # Autograd would hold every activation, so it is on only for a reference that needs it.
    trains = cotangents is not None or state.has_optimizer
    try:
        run, dtypes = reference.capture(inputs, cotangents, trains=trains)
    except RuntimeError as error:
        if trains or "grad" not in str(error):
            raise
        trains = True
        run, dtypes = reference.capture(inputs, None, trains=trains)
    if not any(map(is_narrow, dtypes)):
        return run
    outputs, products = reference.call(inputs, trains=trains and cotangents is None)
    errors = [
        relative_error(array, run.outputs[name].array)
        for name, array in outputs.items()
        if name in run.outputs and run.outputs[name].shape == array.shape
    ]
    working = commonest(products) if products else run.precision
    return dataclasses.replace(run, working=working, rounding=max(errors, default=0.0))


def _require_values(tensors: Iterable[Any]) -> None:
    if any(tensor.is_meta for tensor in tensors):
        raise UsageError("The reference is run, so its weights and inputs need values.")


@dataclasses.dataclass
class _Reference:
    function: Callable[..., Any]
    signature: Any
    """The function whose parameters give the inputs their names."""
    state: State

    def call(self, inputs: Inputs, *, trains: bool) -> tuple[dict[str, Array], list[str]]:
        """Runs it as it is. Returns its floating-point outputs, and the dtypes of its products."""
        guard, given = Guard(self.state), self._tensors(inputs, widen=False)
        with self._running(), before_steps(lambda optimizer, *_: self.state.save([optimizer])):
            result = _call_reference(self.function, given, guard, trains=trains)
            outputs = named_outputs(result, torch.is_tensor).items()
            floats = {name: numbers(x).copy() for name, x in outputs if x.is_floating_point()}
        return floats, guard.products

    def capture(
        self, inputs: Inputs, cotangents: Cotangents | None, *, trains: bool
    ) -> tuple[Run, set[Any]]:
        """Runs it widened. Also returns the dtypes that it would have used."""
        state = self.state
        weights = {name: it for name, it in state.weights().items() if it.numel()}
        keeper = Keeper(state)
        training = _Training(keeper)
        with self._running(), contextlib.ExitStack() as hooks:
            widen_in_place(state.tensors(), for_training=trains)
            given = self._tensors(inputs, widen=True)
            if cotangents:
                given = _differentiable(given, weights)
            for name, tensor in weights.items():
                keeper.add_weight(name, tensor)
            named = named_arrays(given, torch.is_tensor, self.signature)
            kept = {name: keeper.add_input(tensor) for name, tensor in named.items()}
            hooks.enter_context(register_module_forward_pre_hook(keeper.enter))
            hooks.enter_context(register_module_forward_hook(keeper.leave, always_call=True))
            hooks.enter_context(before_steps(training.before_step))
            hooks.enter_context(after_steps(training.after_step))
            result = _call_reference(self.function, given, keeper, trains=trains)
            result = tree_map(keeper.as_tensor, result)
            training.require_known_model()
            held = training.held()
            # A weight that is returned as well as changed is compared by its change.
            changed = {address(it) for it in tensors_in([*keeper.weights.values()]) if held}
            returned = named_outputs(result, lambda it: torch.is_tensor(it) or is_number(it))
            counts = {name: returned.pop(name) for name, it in [*returned.items()] if is_number(it)}
            outputs = {
                name: tensor
                for name, tensor in returned.items()
                if tensor.numel() and not (address(tensor) in changed and state.was_written(tensor))
            }
            used = {state.dtype_of(it) for it, _ in keeper.weights.values()}
            used.update(keeper.dtypes)
            used.update(it.dtype for it in tensors_in(self._tensors(inputs, widen=False)))
            run = Run(
                keeper.shelf.values,
                {name: at for name, at in kept.items() if at is not None},
                {name: training.value(tensor, "output") for name, tensor in outputs.items()},
                training.parameters(),
                narrowest(dtype_name(it) for it in used if it.is_floating_point),
                any(it.training and hasattr(it, "running_mean") for _, it in state.modules()),
                held,
                numbers=counts,
                settings=training.settings(),
            )
            if cotangents:
                run = training.pull_back(run, cotangents(run), outputs, named)
        return run, used

    def _tensors(self, inputs: Inputs, *, widen: bool) -> Inputs:
        """The inputs as tensors on the reference's device, in the dtype of its parameters."""
        weights = list(self.state.weights().values()) or self.state.tensors()
        device = next((tensor.device for tensor in weights), None)
        dtypes = (self.state.dtype_of(it) for it in weights)
        dtype = next((it for it in dtypes if it.is_floating_point and it.itemsize > 1), None)
        given = as_tensors(inputs, like=(device, widened(dtype) if widen else dtype))
        _require_values(tensors_in(given))
        if not widen:
            return given
        return Inputs(*tree_map_only(torch.Tensor, widened, (*given,)))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        # By default, fork_rng would start every GPU.
        devices = {it.device for it in self.state.tensors() if it.device.type == "cuda"}
        with ONE_RUN, torch.random.fork_rng(sorted(devices, key=str)), unfused_kernels():
            try:
                yield
            finally:
                self.state.restore()


def _call_reference(
    function: Callable[..., Any], given: Inputs, mode: Guard, *, trains: bool
) -> Any:
    with torch.set_grad_enabled(trains), mode:
        return function(*given.args, **given.kwargs)


def _differentiable(given: Inputs, weights: Mapping[str, Any]) -> Inputs:
    """Lets gradients reach the float inputs, and the parameters of a model that is all frozen."""
    parameters = [it for it in weights.values() if isinstance(it, torch.nn.Parameter)]
    if not any(it.requires_grad for it in parameters):
        for parameter in parameters:
            parameter.requires_grad_(parameter.is_floating_point())

    def leaf(tensor: Any) -> Any:
        # The clone may be written to, which a leaf may not.
        return tensor.detach().requires_grad_().clone() if tensor.is_floating_point() else tensor

    with torch.enable_grad():
        return Inputs(*tree_map_only(torch.Tensor, leaf, (*given,)))


class _Training:
    """Collects what a run does to its weights: their gradients, changes and optimizer state."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._optimizers: dict[int, Any] = {}
        self._settings: dict[tuple[int, int], list[dict[str, Any]]] = {}
        self._totals: dict[str, list[Value]] = {}
        self._gradients = {id(it): it.grad for it in keeper.state.tensors()}
        self._parameters: dict[str, Parameter] = {}
        self._values_at_step = 0

    def before_step(self, optimizer: Any, *_: Any) -> None:
        if not self._keeper.is_own_thread:
            return
        self._keeper.state.save([optimizer])
        self._keeper.phase = "update"
        self._optimizers[id(optimizer)] = optimizer
        for at, group in enumerate(optimizer.param_groups):
            shown = {key: it for key, it in group.items() if key not in _UNSHOWN_SETTINGS}
            self._settings.setdefault((id(optimizer), at), []).append(shown)

    def after_step(self, optimizer: Any, *_: Any) -> None:
        keeper = self._keeper
        if not keeper.is_own_thread:
            return
        with keeper.paused():
            own = {id(it) for group in optimizer.param_groups for it in group["params"]}
            for name, total in keeper.updates.items():
                tensor = keeper.weights[name][0]
                if total is not None and total.numel() <= LARGE and id(tensor) in own:
                    self._totals.setdefault(name, []).append(self.value(tensor, "change", total))
        keeper.phase, self._values_at_step = "forward", len(keeper.shelf.values)

    def require_known_model(self) -> None:
        """Refuses a run that ends by training a model of its own making, whose change is unseen."""
        keeper = self._keeper
        known = {id(tensor) for tensor, _ in keeper.weights.values()}
        weights = (it for module in keeper.others.values() for it in module.parameters())
        made = {id(it) for it in weights if it.numel() > 1}
        groups = (it for optimizer in self._optimizers.values() for it in optimizer.param_groups)
        trained = {id(it) for group in groups for it in group["params"]}
        is_run_again = any(it.edge for it in keeper.shelf.values[self._values_at_step :])
        if (trained & made) - known and not is_run_again:
            raise UsageError(
                "The reference trains a model that it makes or copies itself, so its changes "
                "cannot be compared. Make the model outside the function: each run puts it back."
            )

    def settings(self) -> list[str]:
        """Each group of each optimizer as a call, with a list for a setting that changes."""
        found = []
        for (key, _), steps in self._settings.items():
            words = []
            for name, first in steps[0].items():
                spelled = "{:.6g}".format if isinstance(first, float) else str
                texts = [spelled(it[name]) for it in steps]
                text = texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts[:6])}]"
                if first not in (None, False) or name in ("lr", "weight_decay"):
                    words.append(f"{name}={text}")
            found.append(f"{type(self._optimizers[key]).__name__}({', '.join(words)})")
        return found

    def value(self, tensor: Any, op: str, elements: Any = None) -> Value:
        """A value that is made as a tensor was, with its elements or others."""
        shelf, source = self._keeper.shelf, self._keeper.source(tensor)
        last = shelf.values[max(source.parents)] if source.parents else None
        array = numbers(tensor if elements is None else elements)
        if op == "change" and last and shelf.value_of(source, tensor.numel()):
            read = shelf.store(array)
            return dataclasses.replace(last, index=-1, read=read, shape=array.shape, op=op)
        phase = last.phase if last else "forward"
        return shelf.value(array, source, last.module if last else "", op, phase)

    def parameters(self) -> dict[str, Parameter]:
        """The floating-point tensors from before the run. They are read when it is over."""
        for name, (tensor, data) in self._keeper.weights.items():
            if tensor.is_floating_point() and name not in self._parameters:
                role = "frozen" if isinstance(tensor, torch.nn.Parameter) else "buffer"
                role = "trained" if tensor.requires_grad else role
                self._parameters[name] = self._parameter(name, tensor, data, role)
        return self._parameters

    def _parameter(self, name: str, tensor: Any, data: Any, role: str) -> Parameter:
        earlier = self._keeper.state.earlier(data)
        at = np.unravel_index(sample_positions(data.numel()), data.shape or (1,))
        sample = numbers(torch.atleast_1d(earlier)[tuple(map(torch.as_tensor, at))])
        dtype = dtype_name(self._keeper.state.dtype_of(tensor))
        read = functools.partial(numbers, tensor)
        return Parameter(name, tuple(data.shape), sample.astype(np.float64), dtype, role, read)

    def held(self) -> list[Held]:
        """What the run has changed in place."""
        keeper, state, held = self._keeper, self._keeper.state, []
        now, parameters, lasting = state.weights(), self.parameters(), state.lasting()
        for name, (tensor, data) in keeper.weights.items():
            new, weight = now.pop(name, tensor), parameters.get(name)
            is_changed = address(new) != address(data) or state.was_written(data)
            if is_changed and (weight is None or new.shape != data.shape):
                now[name] = new
                if new.shape != data.shape or torch.equal(new.cpu(), state.earlier(data).cpu()):
                    lasting.discard(name)
            elif is_changed:
                total = keeper.updates.get(name) if address(new) == address(data) else None
                change = new.detach().cpu() - state.earlier(data).cpu() if total is None else total
                if change.any():
                    value = self.value(new, "change", change)
                    earlier = self._totals.get(name, [])[:-1]
                    exact, lasts = total is not None, name in lasting or state.was_written(data)
                    held.append(Held(name, "change", value, weight, exact, earlier, lasts))
            if tensor.is_leaf and weight:
                gradient = tensor.grad
                if gradient is not None and gradient is not self._gradients.get(id(tensor)):
                    held.append(Held(name, "gradient", self._kept(gradient.to_dense()), weight))
            for optimizer in self._optimizers.values():
                for key, moment in optimizer.state.get(tensor, {}).items():
                    if torch.is_tensor(moment) and moment.shape == data.shape:
                        held.append(Held(name, key, self._kept(moment), weight))
        for name, new in (now | state.changed_counters()).items():
            if new.numel():
                lasts = name in lasting and name in keeper.weights
                held.append(Held(name, "state", self._kept(new), lasts=lasts))
        return held

    def _kept(self, tensor: Any) -> Value:
        """A tensor as a value, which shares the stored array if it has been kept already."""
        shelf = self._keeper.shelf
        source = self._keeper.source(tensor)
        kept = shelf.value_of(source, tensor.numel())
        if kept is None or source.steps or math.prod(kept.shape) <= LARGE:
            return self.value(tensor, "output")
        return dataclasses.replace(kept, index=-1, shape=tuple(tensor.shape), parents=[kept.index])

    def pull_back(
        self,
        run: Run,
        chosen: Mapping[str, Array],
        outputs: Mapping[str, Any],
        inputs: Mapping[str, Any],
    ) -> Run:
        """Adds to a run the gradients of its weights and inputs."""
        keeper = self._keeper
        seeds = {name: torch.tensor(x).to(outputs[name]) for name, x in chosen.items()}
        indices = {name: keeper.add_input(seed) for name, seed in seeds.items()}
        weights = {
            name: it
            for name, (it, _) in keeper.weights.items()
            if it.requires_grad and name in run.parameters
        }
        parameters = dict(run.parameters)
        for name, tensor in inputs.items():
            if tensor.requires_grad and name in run.inputs:
                value = run.values[run.inputs[name]]
                name = f"input/{name}"
                weights[name] = tensor.grad_fn.next_functions[0][0].variable
                parameters[name] = Parameter(name, value.shape, value.sample, read=value.read)
        live = [name for name in seeds if outputs[name].requires_grad]
        if seeds and not live:
            raise UsageError(
                "No output of the reference has a gradient. For grad=True, it must run outside "
                "no_grad and inference_mode, and return tensors that are not detached."
            )
        gradients: Any = [None] * len(weights)
        if live and weights:
            ends, pulled = [outputs[it] for it in live], [seeds[it] for it in live]
            starts = list(weights.values())
            with keeper:
                gradients = torch.autograd.grad(ends, starts, pulled, allow_unused=True)
        held = list(run.held)
        for (name, tensor), gradient in zip(weights.items(), gradients, strict=True):
            dense = torch.zeros_like(tensor) if gradient is None else gradient.to_dense()
            held.append(Held(name, "gradient", self._kept(dense), parameters[name]))
        kept = {name: run.values[at] for name, at in indices.items() if at is not None}
        return dataclasses.replace(run, held=held, cotangents=kept)
