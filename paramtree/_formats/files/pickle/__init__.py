"""Reads pickles as data. Nothing that a pickle names is ever imported or called.

`machine.py` runs the opcodes and records the calls. `builder.py` turns those records into a tree,
with the handlers in `arrays.py` (NumPy, JAX, Flax) and `tensors.py` (PyTorch).
"""
