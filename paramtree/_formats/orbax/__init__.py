"""Orbax checkpoints, read and written without importing Orbax or JAX."""
