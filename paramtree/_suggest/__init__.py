"""Drafts the rules that make a checkpoint fit a model, from names and shapes alone.

`draft` runs these steps:

1. `wrappers` finds an outer prefix that only one side has.
2. `families` groups the leaves that still differ into repeated layers.
3. `candidate_layouts` says which stored families fit which of the model's by shape.
4. `matcher` chooses among those families, with `vocabulary`, and `layout_choice` among the layouts.
5. `rule_writer` writes the chosen `matches` as few rules.

A choice that is only a guess gets one of the `doubts`, which keeps the alternatives.
"""
