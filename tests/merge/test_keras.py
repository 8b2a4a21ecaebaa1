"""A Keras 3 model as the target of a merge. Keras writes the files and gives the right outputs."""

import os

import numpy as np
import pytest

import paramtree as pt
from tests.support import normal

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
X = normal(3, 5, 4) * 3 + 1


class Gate(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight((shape[-1], shape[-1]), name="w")
        self.b = self.add_weight(shape[-1:], name="b")

    def call(self, x):
        return x * keras.ops.sigmoid(x @ self.w + self.b)


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [keras.layers.Dense(4, activation="tanh") for _ in range(2)]
        self.gate, self.gain = Gate(), self.add_weight((4,))

    def call(self, x):
        return self.gate(self.blocks[1](self.blocks[0](x))) * self.gain


def subclassed():
    model = Subclassed()
    model(X)
    return model


def halved(x):
    return x / 2


def functional(classes=2):
    layers, x = keras.layers, keras.Input((5, 4))
    shared = layers.Dense(4, activation=halved)
    h = shared(layers.Dense(4)(shared(layers.Normalization()(x))))
    h = keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5), Gate()])(h)
    h = layers.MultiHeadAttention(2, 2)(h, h) + layers.Lambda(lambda x: x * X.max())(h)
    return keras.Model(x, layers.Dense(classes, name="head")(h))


def trained(make):
    model = make()
    for seed, variable in enumerate(model.weights):
        variable.assign(abs(normal(*variable.shape, seed=seed)).astype(variable.dtype) / 2)
    for layer in model.layers:
        getattr(layer, "finalize_state", tuple)()
    return model


@pytest.mark.parametrize("make", [functional, subclassed])
def test_a_model_that_is_built_again_gets_the_weights_of_a_file_or_a_model(make, tmp_path):
    old, new = trained(make), make()
    old.compile("adam", "mse")
    old.optimizer.build(old.trainable_variables)
    old.save(tmp_path / "m.keras")
    old.save_weights(tmp_path / "m.weights.h5")
    pt.save(tmp_path / "m.safetensors", old)
    want, before = old(X), new(X)
    for source in (old, *tmp_path.iterdir()):
        np.testing.assert_array_equal(pt.merge_params(source, new)(X), want, str(source))
    np.testing.assert_array_equal(new(X), before)


def test_a_new_head_stays_at_init_and_frozen_layers_stay_frozen(tmp_path):
    old, new = trained(functional), functional(7)
    old.save(tmp_path / "m.keras")
    new.layers[2].trainable = False
    with pytest.raises(pt.MismatchError, match="head/kernel"):
        pt.merge_params(tmp_path / "m.keras", new)
    merged = pt.merge_params(tmp_path / "m.keras", new, "head/.*")
    np.testing.assert_equal(merged.get_weights(), old.get_weights()[:-2] + new.get_weights()[-2:])
    assert [x.trainable for x in merged.weights] == [x.trainable for x in new.weights]


def test_rules_load_torchs_layout_and_the_variables_keep_their_dtype():
    model = keras.Sequential([keras.Input((5, 4)), keras.layers.Dense(3, name="fc")])
    stored = {"fc.weight": normal(3, 4, dtype="float16"), "fc.bias": normal(3, dtype="float16")}
    merged = pt.merge_params(stored, model, rules=pt.Linear("fc", "fc"))
    np.testing.assert_allclose(merged(X), X @ stored["fc.weight"].T + stored["fc.bias"], 1e-5)


def test_a_model_without_weights_is_refused():
    with pytest.raises(pt.UsageError, match="Build it"):
        pt.merge_params({"w": normal(2)}, Subclassed())
