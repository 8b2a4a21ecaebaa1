"""Leaves, lazy views of them, and the checkpoints that hold them."""
