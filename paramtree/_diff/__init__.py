"""Compares two checkpoints: `diff` and `assert_same`."""
