"""Counts a model's operations from one abstract trace, and charges each to a module.

`frameworks` turns a JAX model into a pure function whose module calls leave marks (`calls`).
`trace` traces it forward and backward, `walk` reads the traces, and `primitives` has the prices.
`pytorch` does the same for torch. Both write a `ledger`.
"""
