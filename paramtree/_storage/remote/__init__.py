"""Checkpoints on servers, read by range through fsspec."""
