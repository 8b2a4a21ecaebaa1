"""The three jobs on a small Flax model that is really trained here, with no network."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import paramtree as pt
from paramtree._cli.output import text_of

_FEATURES, _WIDTH, _BLOCKS, _EXAMPLES, _STEPS = 16, 64, 3, 512, 200


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(_WIDTH, name="embed")(x)
        for i in range(_BLOCKS):
            x = x + nn.gelu(nn.Dense(_WIDTH, name=f"block_{i}")(x))
        return nn.Dense(self.classes, name="head")(x)


def _init(model: Classifier) -> Any:
    return jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, _FEATURES)))["params"]


def _train(model: Classifier, params: Any, rate: float, frozen: str) -> Any:
    """Learns which of a point's first coordinates is the largest."""
    points = jax.random.normal(jax.random.key(1), (_EXAMPLES, _FEATURES))
    labels = points[:, : model.classes].argmax(axis=1)
    still, _ = pt.make_mask_trees(params, [frozen, ".*"])
    optimizer = optax.chain(optax.adam(rate), optax.masked(optax.set_to_zero(), still))

    def loss(params: Any) -> Any:
        logits = model.apply({"params": params}, points)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry: Any, _: None) -> tuple[Any, Any]:
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), value

    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), length=_STEPS)
    print(f"Trained for {_STEPS} steps: the loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return params


def _save(name: str, params: Any) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(name).absolute(), params)


def _say(title: str, command: str = "") -> None:
    print(f"\n== {title}" + (f"\n{command}" if command else ""), flush=True)


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print("== Train a 10-class model, and save it with Orbax")
        model = Classifier(classes=10)
        _save("pretrained", _train(model, _init(model), 3e-3, frozen=""))

        _say("Look at the checkpoint", "$ paramtree show pretrained --stats --fold")
        print(text_of(pt.overview("pretrained", stats=True, fold=True)))

        _say("Load it into a 3-class model", '>>> pt.merge_params("pretrained", init)')
        model = Classifier(classes=3)
        init = _init(model)
        try:
            pt.merge_params("pretrained", init)
        except pt.MismatchError as error:
            print(f"MismatchError: {text_of(error.plan)}")

        _say("Do as it says", '>>> pt.merge_params("pretrained", init, dont_load=["head/.*"])')
        before = pt.merge_params("pretrained", init, dont_load=["head/.*"])
        _save("before", before)

        _say("Fine-tune, with the first layer frozen")
        _save("after", _train(model, before, 1e-3, frozen="embed/.*"))

        _say("See what changed", "$ paramtree diff before after")
        print(text_of(pt.diff("before", "after")))
