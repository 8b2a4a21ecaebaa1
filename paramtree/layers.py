"""Linen layers that go with resized checkpoints."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from paramtree._core.errors import UsageError

__all__ = ["AddPositionEmbs"]


class AddPositionEmbs(nn.Module):
    """Adds position embeddings (1, positions, dim) to inputs (batch, seq_len, dim).

    With `decode`, a `cache_index` in the `cache` collection says at which position the inputs
    start, and advances past them. The call that creates it adds the first `seq_len` positions.
    Past the last position the result is NaN, since a traced index cannot raise.

    >>> AddPositionEmbs().apply({}, jnp.zeros((1, 2, 1)), jnp.arange(4.0).reshape(1, 4, 1)).ravel()
    Array([0., 1.], dtype=float32)
    """

    decode: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array, posemb: jax.Array) -> jax.Array:
        if inputs.ndim != 3 or posemb.ndim != 3:
            raise UsageError(
                f"Got inputs {inputs.shape} and embeddings {posemb.shape}. "
                "Give (batch, seq_len, dim) and (1, positions, dim)."
            )
        if self.decode:
            started = self.has_variable("cache", "cache_index")
            index = self.variable("cache", "cache_index", lambda: jnp.zeros((), jnp.uint32))
            if started:
                positions = index.value + jnp.arange(inputs.shape[1], dtype=jnp.uint32)
                index.value += inputs.shape[1]
                return inputs + jnp.take(posemb, positions, axis=1, mode="fill")
        if inputs.shape[1] > posemb.shape[1]:
            raise UsageError(
                f"{inputs.shape[1]} tokens are more than the {posemb.shape[1]} positions. "
                "Load longer embeddings, with Resize."
            )
        return inputs + posemb[:, : inputs.shape[1]]
