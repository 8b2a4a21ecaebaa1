"""The rows of a `Summary`: the figures of a module, of an operation, and of the whole model."""

import dataclasses

from paramtree._models.arrays import ArraySpec
from paramtree._summary.work import Phase


@dataclasses.dataclass(frozen=True)
class Costs:
    """The arithmetic of each pass. All but `macs` and `flops` are None with no backward pass.

    Attributes:
        macs: The multiply-adds of matrix products and convolutions in the forward pass.
        flops: Twice `macs`, plus the elementwise and reduction work of the forward pass.
        backward_macs: The MACs of the backward pass alone, for the parameters' gradients.
        backward_flops: The FLOPs of that pass.
        recomputed_macs: The MACs that `jax.checkpoint` or a Pallas kernel runs again for that pass.
        recomputed_flops: The FLOPs that are run again.
        update_macs: In a training step, the MACs after the backward pass, such as Muon's.
        update_flops: The FLOPs of that update.
    """

    macs: int
    flops: int
    backward_macs: int | None
    backward_flops: int | None
    recomputed_macs: int | None
    recomputed_flops: int | None
    update_macs: int | None = dataclasses.field(default=None, kw_only=True)
    update_flops: int | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Counts(Costs):
    """The size of a model or a module, besides its `Costs`.

    Attributes:
        saved_bytes: The activations kept for the backward pass, or None if that was not counted.
        params: The parameters in use. Tied weights count once.
        pruned: The parameters that a mask leaves out.
        state: The elements of its other arrays, such as batch statistics or an optimizer's.
    """

    saved_bytes: int | None
    params: int
    pruned: int
    state: int


@dataclasses.dataclass(frozen=True)
class ModuleSummary(Counts):
    """One module's `Counts`, summed over all its calls and including its children.

    Attributes:
        path: Its name from the root, such as `"block0/attn"`. The root's is `""`.
        parent: The path of the module around it, or None for the root.
        type: The name of its class.
        calls: How often it runs; 0 for a list of layers or a named scope.
        inputs: The `shape` and `dtype` of each array that its first call took.
        outputs: The same for the arrays that the call returned.
        own: Its figures without its children. Over all modules, these add up to the total.
    """

    path: str
    parent: str | None
    type: str
    calls: int
    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    own: Counts


@dataclasses.dataclass(frozen=True)
class OperationSummary(Costs):
    """The `Costs` of one JAX primitive or PyTorch operator, over the whole model.

    Attributes:
        name: Such as `"dot_general"` or `"addmm"`; `"rule"` for modules that the user priced.
        count: How many times it runs in the forward pass.
    """

    name: str
    count: int


@dataclasses.dataclass(frozen=True)
class Unsupported:
    """An operation whose cost is unknown, and so is missing from the figures.

    Attributes:
        name: The key to use in `op_rules` to give it a price.
        path: The module that runs it.
        phase: `"forward"`, `"backward"`, `"recomputed"` or `"update"`.
        count: How many times it runs there.
    """

    name: str
    path: str
    phase: Phase
    count: int
