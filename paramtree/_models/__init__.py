"""Runs a model of any framework, and says which module each operation belongs to."""
