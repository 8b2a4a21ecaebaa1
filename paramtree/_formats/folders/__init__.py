"""Readers of checkpoints that are directories, and of runs of them."""
