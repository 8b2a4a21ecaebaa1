"""Tests of `paramtree._models`. The folder `tests/models` holds reference models."""
