"""Runs a Keras 3 model on the JAX backend. Its layers' named scopes serve as modules."""

from typing import Any

from paramtree._core.errors import UsageError
from paramtree._models.arguments import Inputs, Method, bound_method
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import PureModel
from paramtree._trees.keras import variables_of


def pure_model(model: Any, inputs: Inputs, method: Method) -> PureModel:
    """Separates a built model from its variables, which it then reads from a stateless scope."""
    import keras

    if keras.backend.backend() != "jax" or not model.built:
        raise UsageError(
            "A Keras model must be built, and on the JAX backend. "
            "Set KERAS_BACKEND=jax before importing Keras, and call the model once."
        )
    variables = variables_of(model)
    params = {name: it.value for name, it in variables.items() if it.trainable}
    others = {name: it.value for name, it in variables.items() if not it.trainable}

    def run(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        mapping = [(variables[name], value) for name, value in (params | state[0]).items()]
        with keras.StatelessScope(state_mapping=mapping) as scope:
            result = bound_method(model, method)(*inputs.args, **inputs.kwargs)
        return result, [{name: scope.get_current_value(it) for name, it in variables.items()}]

    return PureModel(type(model).__name__, params, [others], inputs, run)
