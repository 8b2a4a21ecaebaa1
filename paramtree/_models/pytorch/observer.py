"""Runs a PyTorch module, and shows each operator to an observer that knows the current module."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from paramtree._core.errors import UsageError
from paramtree._models.arguments import Inputs, Method, bound_method
from paramtree._models.arrays import is_array
from paramtree._models.pytorch.copies import copied_attributes

# torch has no per-thread form of its kernel flags or its seed. Runs take turns, so that each puts
# back the user's settings and not those of another run.
ONE_RUN = threading.RLock()


def path_of(name: str) -> str:
    """PyTorch's dotted name of a module or a tensor, as a path."""
    return name.replace(".", "/")


def as_tensors(inputs: Inputs, like: tuple[Any, Any] = (None, None)) -> Inputs:
    """Turns NumPy, JAX and abstract arrays into tensors, so that a port's inputs can be reused.

    `like` is a module's device and floating-point dtype. If they are given, the new tensors get
    them, and JAX's 32-bit integers become the 64-bit ones that PyTorch indexes with.
    """
    device, floats = like

    def convert(leaf: Any) -> Any:
        if torch.is_tensor(leaf) or not is_array(leaf):
            return leaf
        dtype = getattr(torch, leaf.dtype.name)
        if floats and (dtype.is_floating_point or dtype == torch.int32):
            dtype = floats if dtype.is_floating_point else torch.int64
        if not hasattr(leaf, "__array__"):
            return torch.empty(leaf.shape, dtype=dtype, device="meta")
        array = np.array(leaf, np.float32 if leaf.dtype.kind == "V" else None)
        return torch.asarray(array).to(device, dtype)

    return Inputs(*tree_map(convert, (list(inputs.args), dict(inputs.kwargs))))


class Observer(TorchDispatchMode):  # type: ignore[misc]
    """Watches one forward pass of a module.

    A subclass defines `__torch_dispatch__` to see each operator, and may override `call_module`.
    In both, `self.path` is the path of the module that is running.
    """

    path = ""

    def start(self, root: Any, inputs: Inputs) -> None:
        """Sees the module and the inputs that will be run, which hold copies of the tensors."""

    def call_module(
        self, module: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Runs one call of a module's `forward`. TorchScript modules are not seen."""
        return run(*args, **kwargs)

    def run(self, model: Any, inputs: Inputs, method: Method, *, with_values: bool) -> Any:
        """Returns the model's result for inputs from `as_tensors`, and leaves both unchanged.

        It runs on copies of all tensors if `with_values`, and otherwise on fake tensors.
        """
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise UsageError(
                "The module has lazy parameters, with no shapes yet. Call it once first."
            )
        copy = _clone if with_values else _empty_like
        with ONE_RUN, torch.random.fork_rng() if with_values else _fake_tensors():
            args, kwargs = tree_map_only(torch.Tensor, copy, tuple(inputs))
            with copied_attributes(model, copy) as root:
                for name, module in root.named_modules():
                    if not isinstance(module, torch.jit.ScriptModule):
                        self._follow(path_of(name), module)
                self.start(root, Inputs(args, kwargs))
                with unfused_kernels(), torch.no_grad(), self:
                    return bound_method(root, method)(*args, **kwargs)

    def _follow(self, path: str, module: Any) -> None:
        original = module.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with self._inside(path):
                return self.call_module(module, original, args, kwargs)

        # Hooks run outside `forward`, and pruning and weight norm do their work in them.
        vars(module).update(forward=forward, _call_impl=self._inside(path)(module._call_impl))

    @contextlib.contextmanager
    def _inside(self, path: str) -> Iterator[None]:
        outer, self.path = self.path, path
        try:
            yield
        finally:
            self.path = outer


def _clone(tensor: Any) -> Any:
    # Even a forward pass can write to weights, as Embedding's max_norm does.
    return tensor.detach().clone()


def _empty_like(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


@contextlib.contextmanager
def _fake_tensors() -> Iterator[None]:
    """Makes new tensors fake. Unlike meta tensors, these keep transformers from reading values."""
    logger, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_elsewhere)  # The mode logs each error that it raises.
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        logger.removeFilter(is_from_elsewhere)


@contextlib.contextmanager
def unfused_kernels() -> Iterator[None]:
    """Makes attention and recurrent layers run as separate products, and none of those in TF32."""
    backends = torch.backends
    settings: list[tuple[Any, str, Any]] = [
        (backends.mkldnn, "enabled", False),
        (backends.cudnn, "enabled", False),
    ]
    if hasattr(backends.cuda.matmul, "fp32_precision"):
        products = backends.cuda.matmul, backends.mkldnn.matmul
        settings += [(owner, "fp32_precision", "ieee") for owner in products]
    precision = "highest"
    with contextlib.suppress(RuntimeError):  # It is raised once a program has set both ways.
        precision = torch.get_float32_matmul_precision()
    with contextlib.ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        with torch.inference_mode(False), sdpa_kernel(SDPBackend.MATH):
            yield
