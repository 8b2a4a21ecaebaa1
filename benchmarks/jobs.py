"""The work that is timed. Each function runs in a process of its own, and imports what it needs.

A function that returns a number has timed the part that matters itself, without its set-up.
"""

import sys
import time
from collections.abc import Callable
from typing import Any


def read_only(*paths: str) -> None:
    """The floor: every byte into a reused buffer, a thread a file."""
    from concurrent.futures import ThreadPoolExecutor

    def read(path: str) -> None:
        buffer = bytearray(1 << 19)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(read, paths))


def torch_diff(a: str, b: str) -> None:
    import torch
    from safetensors import safe_open

    with safe_open(a, "pt") as left, safe_open(b, "pt") as right:
        for name in sorted(set(left.keys()) & set(right.keys())):
            x, y = left.get_tensor(name).flatten(), right.get_tensor(name).flatten()
            d, norm = y - x, x.norm()
            print(name, d.abs().max(), d.norm() / norm, torch.dot(x, y) / norm / y.norm())


def numpy_average(target: str, a: str, b: str) -> None:
    from safetensors.numpy import load_file, save_file

    left, right = load_file(a), load_file(b)
    save_file({name: (x + right[name]) / 2 for name, x in left.items()}, target)


def clu_stats(path: str) -> None:
    from clu import parameter_overview
    from safetensors.flax import load_file

    print(parameter_overview.get_parameter_overview(load_file(path)))


def orbax_diff(a: str, b: str) -> None:
    import numpy as np
    import orbax.checkpoint as ocp

    left, right = (ocp.StandardCheckpointer().restore(path) for path in (a, b))
    for name in sorted(left.keys() & right.keys()):
        x, y = np.ravel(left[name]), np.ravel(right[name])
        d, norm = y - x, np.linalg.norm(x)
        print(name, np.abs(d).max(), np.linalg.norm(d) / norm, x @ y / norm / np.linalg.norm(y))


def safe_open_loop(path: str) -> None:
    from safetensors import safe_open

    with safe_open(path, "np") as file:
        for name in file.keys():  # noqa: SIM118
            part = file.get_slice(name)
            print(name, part.get_shape(), part.get_dtype())


def orbax_metadata(path: str) -> None:
    import jax
    import orbax.checkpoint as ocp

    tree = ocp.StandardCheckpointer().metadata(path).item_metadata.tree
    for keys, leaf in jax.tree.leaves_with_path(tree):
        print(jax.tree_util.keystr(keys), leaf.shape, leaf.dtype)


def safetensors_load(path: str) -> None:
    import jax
    from safetensors.flax import load_file

    jax.block_until_ready(load_file(path))


def abstract_load(path: str) -> None:
    import jax

    import paramtree as pt

    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    with pt.open_checkpoint(path) as stored:
        model = {
            n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device) for n, x in stored.items()
        }
    jax.block_until_ready(pt.merge_params(path, model))


def summarize_vit() -> float:
    import paramtree as pt
    from tests.models.costs import CASES

    case = CASES["vit_b16"]
    return _timed(lambda: str(pt.summarize(case.make(), *case.inputs)))


def tabulate_vit() -> float:
    import jax
    import numpy as np

    from tests.models.costs import CASES

    model, key = CASES["vit_b16"].make(), jax.random.key(0)
    inputs = [np.zeros(x.shape, x.dtype) for x in CASES["vit_b16"].inputs]
    return _timed(lambda: model.tabulate(key, *inputs, compute_flops=True, compute_vjp_flops=True))


def summarize_70b() -> None:
    import paramtree as pt
    from tests.models.costs import LARGE

    summary = pt.summarize(LARGE.make(), *LARGE.inputs)
    assert summary.total.params > 70e9 and summary.total.backward_macs == LARGE.backward_macs
    print(summary)


def suggest_vit(path: str) -> float:
    import jax

    import paramtree as pt
    from tests.models.ports import ViT

    image = jax.ShapeDtypeStruct((1, 224, 224, 3), "float32")
    model = jax.eval_shape(ViT().init, jax.random.key(0), image)["params"]
    return _timed(lambda: pt.suggest_rules(path, model))


def jax_names() -> float:
    import jax

    tree = _many_leaves()
    return _timed(lambda: [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(tree)])


def our_names() -> float:
    import jax  # noqa: F401  # As for the peer, importing is not timed.

    from paramtree import tree_flatten_with_names

    tree = _many_leaves()
    return _timed(lambda: tree_flatten_with_names(tree))


def our_merge(kind: str) -> float:
    import jax

    from paramtree import merge_params

    trees = _many_leaves(), _many_leaves()
    loaded, inited = jax.device_put(trees) if kind == "jax" else trees
    return _timed(lambda: merge_params(loaded, inited))


def _many_leaves() -> dict[str, Any]:
    import numpy as np

    return {
        f"block_{i}": {
            f"layer_{j}": {name: np.ones(4, "float32") for name in ("kernel", "bias")}
            for j in range(50)
        }
        for i in range(1000)
    }


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    if (seconds := globals()[sys.argv[1]](*sys.argv[2:])) is not None:
        print(f"\ntimed {seconds}", file=sys.stderr)
