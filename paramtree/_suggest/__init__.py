"""Drafts the rules that make a checkpoint fit a model, from names and shapes alone.

`draft` runs these steps:

1. `preparations` folds, joins and cuts the stored leaves that the model keeps in another form.
2. `wrappers` finds an outer prefix that only one side has, and `resizes` the tables that grew.
3. `layers` and `families` group the leaves that still differ into repeated layers.
4. `matcher` lists the stored families that fit each of the model's, by `candidate_layouts`.
5. `assignment` chooses among those families, with `vocabulary`, and `layout_choice` among layouts.
6. `copies` fills what is left from leaves that are read twice, such as a tied head.
7. `rule_writer` writes the chosen `matches` as few rules.

A choice that is only a guess gets one of the `doubts`, which names the alternative. `losses`
measures the trained weights that are left over.
"""
