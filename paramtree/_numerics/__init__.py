"""Arithmetic on leaves, a block at a time."""
