"""Loads a checkpoint into a model: `merge_params` and `plan_merge`."""
