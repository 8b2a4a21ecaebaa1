"""The functions of JAX that have moved since its oldest supported release. This imports JAX."""

import importlib
from typing import Any

import jax


def _find(name: str, module: Any, old_module: str, old_name: str | None = None) -> Any:
    if hasattr(module, name):
        return getattr(module, name)
    return getattr(importlib.import_module(old_module), old_name or name)


enable_x64 = _find("enable_x64", jax, "jax.experimental")
auto_axes = _find("auto_axes", jax.sharding, "jax.experimental.shard")
set_mesh = _find("set_mesh", jax, "jax.sharding", "use_mesh")
_get_mesh = _find("get_mesh", jax.sharding, "jax._src.mesh", "get_concrete_mesh")


def current_mesh() -> Any:
    """Returns the mesh that `set_mesh` has set, or None."""
    mesh = _get_mesh()
    return None if mesh is None or mesh.empty else mesh


def x64_enabled() -> bool:
    """Whether JAX keeps 64-bit dtypes in this thread."""
    return bool(jax.dtypes.canonicalize_dtype("int64") == "int64")


def layout_of(array: Any) -> Any:
    """Returns the order of an array's axes in device memory, or None if it states none."""
    format = getattr(array, "format", None)
    return getattr(format, "layout" if hasattr(format, "layout") else "device_local_layout", None)
