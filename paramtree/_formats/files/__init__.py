"""Readers of checkpoints that are one file. `table.py` lists them."""
