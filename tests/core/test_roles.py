import jax
import numpy as np
import optax
import pytest
from flax import nnx

import paramtree as pt
from paramtree._core.leaves.roles import role_of
from paramtree._sources import opened

MATRIX = np.ones((2, 3), "float32")


def roles(tree):
    with opened(tree) as checkpoint:
        return {name: role_of(name, leaf).name for name, leaf in checkpoint.items()}


@pytest.mark.parametrize(
    ("name", "value", "role"),
    [
        ("optimizer/target/encoder/kernel", MATRIX, "PARAMETER"),
        ("optimizer/state/param_states/encoder/kernel/v_row", MATRIX, "OPTIMIZER"),
        ("state/param_states/encoder/kernel/v", MATRIX, "OPTIMIZER"),
        ("optimizer/state/step", np.int32(3), "COUNTER"),
        ("optimizer/vars/2", MATRIX, "OPTIMIZER"),
        ("optimizer_weights/Adam/dense/kernel/m:0", MATRIX, "OPTIMIZER"),
        ("optimizer/state/model.fc.weight/exp_avg", MATRIX, "OPTIMIZER"),
        ("optimizer/state/0/step", np.float32(3), "COUNTER"),
        ("critic_opt_state/0/mu/w", MATRIX, "OPTIMIZER"),
        ("camera_optimizer.pose", MATRIX, "PARAMETER"),
        ("ssm/log_step", np.float32(3), "PARAMETER"),
        ("step", np.arange(8), "COUNTER"),
        ("bn/moving_variance", MATRIX[0], "STATE"),
        ("ema_params/fc/kernel", MATRIX, "STATE"),
        ("rotary.inv_freq", MATRIX[0], "CONSTANT"),
        ("metrics/mean/total", MATRIX[0], "CONSTANT"),
        ("best_loss", np.float32(3), "CONSTANT"),
        ("dropout_rng", np.zeros(2, "uint32"), "RNG"),
        ("attn/key", MATRIX, "PARAMETER"),
    ],
)
def test_a_leaf_is_known_by_what_its_framework_calls_it(name, value, role):
    assert roles({name: value}) == {name: role}


def test_each_variable_of_nnx_has_the_role_of_its_type():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    for kind, role in {nnx.Param: "PARAMETER", nnx.BatchStat: "STATE", nnx.RngState: "RNG"}.items():
        assert set(roles(nnx.state(model, kind)).values()) == {role}
    state = {"opt_state": optax.adam(1).init({"w": MATRIX}), "key": jax.random.key(0)}
    assert list(roles(state).values()) == ["RNG", "COUNTER", "OPTIMIZER", "OPTIMIZER"]


def test_the_weights_inside_an_optimizer_are_totalled_as_parameters():
    state = {"param_states": {"w": {"v": MATRIX[0]}}, "step": np.int32(1)}
    report = pt.overview({"optimizer": {"target": {"w": MATRIX}, "state": state}})
    assert {name: x.size for name, x in report.by_collection.items()} == {
        "params": 6,
        "opt_state": 4,
    }
