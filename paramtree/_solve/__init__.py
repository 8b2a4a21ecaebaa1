"""Settles a draft by running the model beside a reference, so that names do not matter.

1. `slots` finds the model's weights in its unrolled program, a stacked leaf layer by layer.
2. `candidates` ranks the `choices` for a slot. Their `materials` are leaves of the `pool` that the
   reference used at that point, whole, cut, summed or joined, and they have each layout that fits.
3. `search` tries them in the order of execution, until a value follows that the reference also has.
   `trials` computes those values, and `probes` compares them.
4. If no choice does, `dead_ends` tries `revisions` of the choices just before.
5. `choice_rules` writes the result as few rules, with `name_templates`. `settle` runs it all.
"""
