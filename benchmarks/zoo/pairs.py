"""A port beside its reference, and the plain comparison of outputs that judges each trial."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

import paramtree as pt
from benchmarks.zoo import mutants

_SAME_OUTPUTS = 1e-4
_LEAST_EFFECT, _MOST_EFFECT = 1e-3, 1e3
"""A planted mistake counts if it changes the outputs by a relative error between these."""


class Port(NamedTuple):
    tree: Any
    apply: Callable[..., Any]
    """Takes the tree and the inputs."""

    def holding(self, weights: Any) -> "Port":
        """The same port with the leaves of another tree, whose classes may be a mutant's."""
        structure = jax.tree.structure(self.tree)
        return Port(jax.tree.unflatten(structure, jax.tree.leaves(weights)), self.apply)


@dataclasses.dataclass
class Pair:
    """A PyTorch model, and the source of its port."""

    reference: Any
    source: ModuleType
    build: Callable[[ModuleType], Port]
    """Makes the port, at init, from its source or a mutant of that."""
    inputs: Mapping[str, Any]
    """The reference takes these by name, and the port in order."""
    right_weights: Any

    def __post_init__(self) -> None:
        self.port = self.build(self.source)
        self.right = self.port.holding(self.right_weights)
        self.stored = {name: x.numpy() for name, x in self.reference.state_dict().items()}

    def output(self, port: Port) -> Any:
        """The port's first output, without its padding."""
        return self._unpadded(port.apply(port.tree, *self.inputs.values())[0])

    def _unpadded(self, output: Any) -> Any:
        mask = self.inputs.get("attention_mask")
        return output[mask > 0] if mask is not None and output.shape[:2] == mask.shape else output

    def error(self) -> float:
        """How far the port with the right weights is from the reference."""
        tensors = {name: torch.tensor(x) for name, x in self.inputs.items()}
        tensors = {name: x if x.is_floating_point() else x.long() for name, x in tensors.items()}
        with torch.no_grad():
            expected = self.reference(**tensors)[0].numpy()
        return distance(self.output(self.right), self._unpadded(expected))

    def verify(self, port: Port, **options: Any) -> Any:
        return pt.verify(
            lambda *inputs: port.apply(port.tree, *inputs),
            self.reference,
            *self.inputs.values(),
            reference_inputs=(),
            reference_kwargs=self.inputs,
            **options,
        )

    def solve(self, port: Port) -> Any:
        return pt.suggest_rules(
            self.stored,
            port.tree,
            reference=pt.record(self.reference, kwargs=self.inputs),
            inputs=tuple(self.inputs.values()),
            apply=port.apply,
        )

    def load(self, port: Port, draft: Any) -> Any:
        """The port's tree, as the draft's rules fill it."""
        return pt.merge_params(self.stored, port.tree, draft.dont_load, rules=draft.rules)

    def are_right(self, weights: Any) -> bool:
        """Whether some weights give the outputs that the right ones do, in the unchanged port."""
        outputs = self.output(self.port.holding(weights)), self.output(self.right)
        return distance(*outputs) < _SAME_OUTPUTS

    def wrong_ports(
        self, seed: int, changes: mutants.Changes, measure: Callable[[Port], Any]
    ) -> Iterator[tuple[Port, mutants.Mutant]]:
        """Yields the mutants that still run, and that change what `measure` gives."""
        expected = measure(self.right)
        ran = mutants.lines_that_run(self.source, lambda: self.output(self.right))
        for mutant in mutants.mutants(self.source, ran, seed, changes):
            try:
                port = self.build(mutant.module)
                effect = distance(measure(port.holding(self.right_weights)), expected)
            except Exception:
                continue
            if _LEAST_EFFECT < effect < _MOST_EFFECT:
                yield port, mutant


def randomized(model: Any, keep: str | None = None) -> Any:
    """Gives a model weights that are nowhere zeros or ones, but for those named with `keep`."""
    torch.manual_seed(0)
    statistics = [(name, x) for name, x in model.named_buffers() if "running" in name]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *statistics]:
            if keep and keep in name:
                continue
            if weight.ndim > 1 and weight[0].numel() > 1:
                weight.copy_(torch.randn_like(weight) / weight[0].numel() ** 0.5)
            else:
                weight.add_(0.2 * torch.rand_like(weight))
    return model.eval()


def distance(got: Any, expected: Any) -> float:
    """The relative L2 error of a tree of arrays."""
    ours, theirs = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(side)]).astype(np.float64)
        for side in (got, expected)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
