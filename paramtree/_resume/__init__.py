"""Restores a whole train state after the code has changed.

`anatomy` takes both states apart. `resume` merges the parameters, has `moments` move all that
mirrors them by the same rules, and has `counters` pair what is left, but for the `hyperparameters`.
"""
