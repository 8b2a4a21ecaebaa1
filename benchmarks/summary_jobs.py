"""The jobs that time `summarize`. Each imports what it needs, to be run in a fresh process."""


def import_only() -> None:
    """What the other jobs spend on importing JAX and Flax, before either tool starts."""
    from tests.models.costs import CASES

    assert CASES["vit_b16"].make()


def summarize_vit() -> None:
    """ViT-B/16, forward and backward, as text."""
    import paramtree as pt
    from tests.models.costs import CASES

    case = CASES["vit_b16"]
    summary = pt.summarize(case.make(), *case.inputs)
    assert (summary.total.macs, summary.total.backward_macs) == (case.macs, case.backward_macs)
    assert str(summary)


def tabulate_vit() -> None:
    """The same with `nn.tabulate` and both of its FLOP options."""
    import jax
    import numpy as np

    from tests.models.costs import CASES

    case = CASES["vit_b16"]
    inputs = [np.zeros(x.shape, x.dtype) for x in case.inputs]
    key = jax.random.key(0)
    assert case.make().tabulate(key, *inputs, compute_flops=True, compute_vjp_flops=True)


def summarize_70b() -> None:
    """A scanned decoder of 70 billion parameters, on 4,096 tokens."""
    import paramtree as pt
    from tests.models.costs import LARGE

    summary = pt.summarize(LARGE.make(), *LARGE.inputs)
    assert (summary.total.macs, summary.total.backward_macs) == (LARGE.macs, LARGE.backward_macs)
    assert summary.total.params > 70e9
    assert str(summary)
