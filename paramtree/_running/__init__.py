"""Runs a port beside its reference, and says which of their values are equal.

`verify` and the solver both stand on this.

1. `calling` holds a JAX model, and calls it for real. `unrolling` turns it into a `Program`, with
   a `Node` for each result of each equation, which `primitives` computes in NumPy.
2. `capture` runs a reference once, and puts its values on a `shelf` to make a `Run`. `recording`
   stores one.
3. `matching` finds the values that equal an array, in any layout, whole or as a slice.
4. `pairing` keeps track of the nodes that have a *match*. Those are *pinned* to it, so that
   rounding never builds up. The nodes since the last matches are a *segment*.

Both sides are *widened*: narrow floats are computed in float32, with narrowing casts left out.
`widening` gives back the digits that weights and constants lost, and `rounding` tells what is left
from a fault.
"""
