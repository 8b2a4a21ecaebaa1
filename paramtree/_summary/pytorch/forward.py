"""Runs a PyTorch module without its weights, and writes its ledger."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._models.pure_model import Inputs, Method, bound_method
from paramtree._models.pytorch.copies import path_of, standing_in
from paramtree._summary.pricing import Pricing
from paramtree._summary.pytorch.operators import work_of
from paramtree._summary.work import Charge, Ledger, Usage, first_line, is_array, specs


def count(model: Any, inputs: Inputs, method: Method, pricing: Pricing) -> Ledger:
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise UsageError("The module has lazy parameters, with no shapes yet. Call it once first.")
    inputs = Inputs(*tree_map(_to_tensor, (list(inputs.args), dict(inputs.kwargs))))
    try:
        with _fake_tensors():
            return _run(model, inputs, method, pricing, _without_values)
    except ParamtreeError:
        raise
    except Exception as error:
        tensors = [
            *model.parameters(),
            *model.buffers(),
            *filter(torch.is_tensor, tree_leaves(inputs)),
        ]
        if any(tensor.is_meta for tensor in tensors):
            error.add_note(
                "summarize ran the module without values. If it needs them, pass a module "
                "and inputs that are not on the meta device."
            )
            raise
        reason = first_line(error)
    with torch.random.fork_rng():
        ledger = _run(model, inputs, method, pricing, _with_values)
    ledger.notes.append(
        f"The figures are for these very inputs, as a run without values failed: {reason}"
    )
    return ledger


@contextlib.contextmanager
def _fake_tensors() -> Iterator[None]:
    """Unlike meta tensors, fake ones tell libraries such as transformers not to look at values."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    disabled, logger.disabled = logger.disabled, True  # It logs each error that it raises.
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        logger.disabled = disabled


def _to_tensor(leaf: Any) -> Any:
    """NumPy, JAX and abstract arrays as tensors, so that a port and its original share inputs."""
    if torch.is_tensor(leaf) or not is_array(leaf):
        return leaf
    if hasattr(leaf, "__dlpack__") and leaf.dtype.kind != "V":
        return torch.asarray(leaf.__array__().copy())
    return torch.empty(leaf.shape, dtype=getattr(torch, leaf.dtype.name), device="meta")


def _without_values(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _with_values(tensor: Any) -> Any:
    # Even a forward pass can write to weights, as Embedding's max_norm does.
    return tensor.detach().clone()


def _run(
    model: Any, inputs: Inputs, method: Method, pricing: Pricing, convert: Callable[[Any], Any]
) -> Ledger:
    args, kwargs = tree_map(lambda x: convert(x) if torch.is_tensor(x) else x, tuple(inputs))
    counter, notes = _Counter(pricing), []
    with standing_in(model, convert) as stand_in:
        for name, module in stand_in.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                notes = ["The work of a TorchScript module is charged to the module that calls it."]
            else:
                counter.follow(path_of(name), module)
        with _plain_kernels(), counter:
            result = bound_method(stand_in, method)(*args, **kwargs)
    given, made = specs(tree_leaves((args, kwargs))), specs(tree_leaves(result))
    modules = {"": Usage(""), **counter.modules}
    modules[""] = Usage(type(model).__name__, 1, given, made)
    for name, module in model.named_modules():
        modules.setdefault(path_of(name), Usage(type(module).__name__))
    return Ledger(modules, counter.charges, notes)


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """Makes attention and recurrent layers run as the matrix products that they are."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            torch.backends.cudnn.flags(enabled=False),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


class _Counter(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, pricing: Pricing) -> None:
        super().__init__()
        self.modules: dict[str, Usage] = {}
        self.charges: list[Charge] = []
        self._pricing = pricing
        self._path, self._prepaid = "", False

    def follow(self, path: str, module: Any) -> None:
        original = module.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            usage = self.modules.setdefault(path, Usage(type(module).__name__))
            price, prepaid = None, self._prepaid
            if not prepaid:
                with self._inside(path, prepaid=True):  # What a rule computes is not the model's.
                    price = self._pricing.of_module(path, module, args, kwargs)
            if price and price.forward:
                self.charges.append(Charge(path, "forward", "rule", 1, price.forward))
                prepaid = True
            with self._inside(path, prepaid=prepaid):
                result = original(*args, **kwargs)
            if not usage.calls:
                usage.inputs = specs(tree_leaves((args, kwargs)))
                usage.outputs = specs(tree_leaves(result))
            usage.calls += 1
            return result

        # Hooks run outside `forward`, and pruning and weight norm do their work in them.
        vars(module).update(forward=forward, _call_impl=self._inside(path)(module._call_impl))

    @contextlib.contextmanager
    def _inside(self, path: str, *, prepaid: bool = False) -> Iterator[None]:
        outer = self._path, self._prepaid
        self._path, self._prepaid = path, prepaid or self._prepaid
        try:
            yield
        finally:
            self._path, self._prepaid = outer

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _apply(op, args, kwargs)
        if self._prepaid or op.namespace == "prim":
            return result
        name = str(op.overloadpacket).removeprefix("aten.")
        inputs, outputs = (list(filter(torch.is_tensor, tree_leaves(x))) for x in (args, result))
        params = dict(zip((a.name for a in op._schema.arguments), args, strict=False), **kwargs)
        work = self._pricing.of_op(name, inputs, outputs, params) or work_of(op, args, outputs)
        if work is None:
            with self:  # The operator's definition in simpler ones gives its price.
                if decomposition_table.get(op, op.decompose)(*args, **kwargs) is not NotImplemented:
                    return result
        self.charges.append(Charge(self._path, "forward", name, 1, work))
        return result


def _apply(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if op is torch.ops.aten._grouped_mm.default and isinstance(args[0], FakeTensor):
        # Only the fake kernel insists on bfloat16.
        return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs)
