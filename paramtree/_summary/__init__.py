"""`summarize`: counts a model's parameters and operations, for each of its modules.

`jax/` and `pytorch/` each find the `work` of a model, with the user's own prices from `pricing`.
`totals` adds that and the sizes of the `weights` up into the `records` of a `report`.
"""
