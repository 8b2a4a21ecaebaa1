"""Counts of the operations that a model performs."""
