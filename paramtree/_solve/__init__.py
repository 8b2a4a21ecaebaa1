"""Finds a model's rules by running it beside a reference, so that names do not matter.

`suggest_rules` drafts from names, and hands that draft to the `solver`:

1. `layers` finds the model's weights in its program, and groups those that are applied together.
2. `reference` knows which stored leaves the reference applied to each of its values.
3. `candidates` lists the recipes that make a layer from those leaves. The `solver` keeps the one
   under which the layer gives a value of the reference.
4. `orders` reads the order of a layer's inputs from the data, and writes orders as layouts.
5. `revisions` has what only later operations can show, such as which layer is the key.
"""
