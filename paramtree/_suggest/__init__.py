"""Drafts the rules that make a checkpoint fit a model, from names and shapes alone.

`draft` finds a recipe for each of the model's leaves, in these steps:

1. `preparations` undoes quantization, adapters and the like, with rules that come first.
2. `wrappers` finds the part of the checkpoint that holds the model. `depths` and `resizes` even out
   stacks and tables of other lengths, so that matching needs to know nothing of those.
3. `layers` and `families` group the leaves that still differ into repeated layers.
4. `matcher` lists the `matches` whose shapes fit, by `arrangements`, also of fused families.
5. `assignment` chooses among those matches, with `vocabulary`, and `layout_choice` among layouts.
6. `copies` fills what is left from leaves that are read twice, such as a tied head.

A choice that is only a guess gets one of the `doubts`, which names the alternative. `report` has
the recipes written as rules, and `losses` measures the trained weights that are left over.
"""
