"""Finds where a port and its reference part, by comparing values and not names.

1. `capture` runs the reference once, and keeps its values as a `Run`. `recording` stores one.
2. `unrolling` turns the port into a `Program`: one `Node` for each result of each equation.
3. `walk` evaluates the nodes in order. A node whose value the reference also has, in any layout,
   has a *twin* (`twins`), and is *pinned* to it, so that rounding never builds up. The nodes since
   the last twins are a *stretch*.
4. When a stretch reaches no twin, `recovery` finds the first value in it whose replacement by one
   of the reference's brings twins back. That is a fault, and the walk goes on from there.
5. `causes` changes the stretch in likely ways, and names a change that makes it agree.
"""
