"""Drafts rules from names and shapes alone.

`wrappers` finds an outer prefix that only one side has. `families` groups the leaves that still
differ into repeated layers, `fits` says which families could be each other by shape, `matching`
chooses among those with the help of `vocabulary`, `orientation` picks their layouts, and `phrasing`
writes the result as few rules. `draft` runs these steps, and checks its rules by applying them.
"""
