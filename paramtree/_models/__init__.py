"""Runs a model of any framework, and says which module each operation belongs to.

A JAX model is followed in three steps:

1. `frameworks.pure_module` (or `function.pure_model`) separates it into its arrays and a function
   of them, a `PureModel`. `linen`, `nnx`, `equinox` and `haiku` each do this for one framework.
2. `tracing.trace_model` traces that function, while `calls` labels each call of a module.
3. `Trace.path` gives the module of an equation, and `bodies` the code inside `jit` or `scan`.

A PyTorch module is run, not traced: see `pytorch.observer`.

A module's *path* is its attribute names from the root, joined by `/`. The root's path is empty.
"""
