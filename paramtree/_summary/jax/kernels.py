"""Counts Pallas kernels such as flash attention as the attention that they stand for."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from paramtree._summary.work import OpWork, Work, owner

_GPU_ATTENTION = os.path.join("pallas", "ops", "gpu", "attention.py")


def recomputation(ops: Sequence[OpWork]) -> Iterator[OpWork]:
    """Yields corrections that move what kernels recompute out of the backward pass.

    Nothing marks that work. But the gradients of a matrix product are two products of its size, so
    it is what a module's backward kernels do beyond twice its forward kernels.
    """
    macs = {"forward": Counter[str](), "backward": Counter[str]()}
    for op in ops:
        if op.kernel is not None and op.work and op.phase in macs:
            macs[op.phase][op.kernel] += op.work.macs
    needed: Counter[str] = Counter()
    for path, count in macs["forward"].items():  # A forward kernel may have a scope of its own.
        needed[owner(path, {"", *macs["backward"]})] += 2 * count
    for path, count in macs["backward"].items():
        if 0 < needed[path] < count:
            again = Work.of_macs(count - needed[path])
            yield OpWork(path, "backward", "dot_general", 0, again.times(-1))
            yield OpWork(path, "recomputed", "dot_general", 0, again)


def unmasked_trips(loop: Any) -> int | None:
    """For a loop of JAX's causal attention on GPUs, its trips without the mask; otherwise None.

    Each trip reads one block of the sequence.
    """
    body = loop.params["body_jaxpr"].jaxpr
    if _GPU_ATTENTION not in (body.debug_info.func_src_info or ""):
        return None
    reads = [eqn for eqn in body.eqns if eqn.primitive.name in ("get", "masked_load")]
    blocks = [eqn.invars[0].aval.shape[0] // eqn.outvars[0].aval.shape[0] for eqn in reads]
    return max(blocks, default=None)
