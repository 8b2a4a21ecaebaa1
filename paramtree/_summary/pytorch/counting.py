"""Counts a PyTorch module's weights, and its forward pass, without values if it can run so."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from paramtree._core.errors import ParamtreeError
from paramtree._models.arguments import Inputs, Method
from paramtree._models.arrays import specs
from paramtree._models.pytorch.observer import Observer, as_tensors, path_of
from paramtree._summary.pricing import Pricing
from paramtree._summary.pytorch.operators import work_of
from paramtree._summary.weights import ByName, Size, count_elements
from paramtree._summary.work import ModelWork, ModuleCalls, OpWork, first_sentence

_PARAMETRIZED = re.compile(r"parametrizations/([^/]+)/original$")


def count_weights(model: Any, mask: ByName) -> list[Size]:
    """The size of each tensor. A pruned parameter has its name from before it was pruned."""
    buffers = {
        path_of(name): tensor for name, tensor in model.named_buffers(remove_duplicate=False)
    }
    params, pruning = {}, {}
    for dotted, tensor in model.named_parameters(remove_duplicate=False):
        name = stored = path_of(dotted)
        for ending, mask_ending in (("_orig", "_mask"), ("/original", "/0/mask")):
            buffer = stored.removesuffix(ending) + mask_ending
            if stored.endswith(ending) and buffer in buffers:
                name = _PARAMETRIZED.sub(r"\1", stored).removesuffix("_orig")
                pruning[name] = buffers.pop(buffer)
        params[name] = tensor
    mask = {path_of(name): values for name, values in mask.items()}
    return count_elements(params, [buffers], [pruning, mask])


def count_forward(model: Any, inputs: Inputs, method: Method, pricing: Pricing) -> ModelWork:
    """Counts a run on fake tensors or, if that fails, a run on the real ones."""
    inputs = as_tensors(inputs)
    try:
        return _count(model, inputs, method, pricing, with_values=False)
    except ParamtreeError:
        raise
    except Exception as error:
        if any(t.is_meta for t in (*model.parameters(), *model.buffers(), *_tensors(inputs))):
            error.add_note(
                "summarize ran the module without values. If it needs them, pass a module "
                "and inputs that are not on the meta device."
            )
            raise
        reason = first_sentence(error)
    work = _count(model, inputs, method, pricing, with_values=True)
    work.notes.append(
        f"The figures are for these very inputs, as a run without values failed: {reason}"
    )
    return work


def _count(
    model: Any, inputs: Inputs, method: Method, pricing: Pricing, *, with_values: bool
) -> ModelWork:
    counter, notes = _OperatorCounter(pricing), []
    result = counter.run(model, inputs, method, with_values=with_values)
    given, returned = specs(tree_leaves(inputs)), specs(tree_leaves(result))
    modules = counter.modules | {"": ModuleCalls(type(model).__name__, 1, given, returned)}
    for name, module in model.named_modules():
        modules.setdefault(path_of(name), ModuleCalls(type(module).__name__))
        if isinstance(module, torch.jit.ScriptModule):
            notes = ["The work of a TorchScript module is charged to the module that calls it."]
    return ModelWork(modules, counter.ops, notes)


class _OperatorCounter(Observer):
    """Collects the calls of each module, and the work of each operator."""

    def __init__(self, pricing: Pricing) -> None:
        super().__init__()
        self.modules = {"": ModuleCalls("")}
        self.ops: list[OpWork] = []
        self._pricing, self._paused = pricing, False

    def call_module(
        self, module: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        seen = self.modules.setdefault(self.path, ModuleCalls(type(module).__name__))
        price = None
        if not self._paused:
            with self._pausing():  # What the user's function computes is not the model's work.
                price = self._pricing.of_module(self.path, module, args, kwargs)
        work = price.forward if price else None
        if work:
            self.ops.append(OpWork(self.path, "forward", "rule", 1, work))
        with self._pausing() if work else contextlib.nullcontext():
            result = run(*args, **kwargs)
        if not seen.calls:
            seen.inputs = specs(tree_leaves((args, kwargs)))
            seen.outputs = specs(tree_leaves(result))
        seen.calls += 1
        return result

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _apply(op, args, kwargs)
        if self._paused or op.namespace == "prim":
            return result
        name, outputs = str(op.overloadpacket).removeprefix("aten."), _tensors(result)
        params = dict(zip((a.name for a in op._schema.arguments), args, strict=False), **kwargs)
        work = self._pricing.of_op(name, _tensors(args), outputs, params)
        work = work or work_of(op, args, kwargs, outputs)
        if work is None:
            with self:  # Count the simpler operators that this one is defined by.
                if decomposition_table.get(op, op.decompose)(*args, **kwargs) is not NotImplemented:
                    return result
        self.ops.append(OpWork(self.path, "forward", name, 1, work))
        return result


def _tensors(tree: Any) -> list[Any]:
    return list(filter(torch.is_tensor, tree_leaves(tree)))


def _apply(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if str(op) == "aten._grouped_mm.default" and isinstance(args[0], FakeTensor):
        # Only the fake kernel insists on bfloat16.
        return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs)
