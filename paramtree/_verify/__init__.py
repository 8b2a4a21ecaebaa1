"""Says whether a port agrees with its reference, and where they part. It stands on `_running`.

1. The verdict is on real calls. `outputs` pairs what the two return, and `held` what belongs to
   their weights: gradients, changes and an optimizer's moments. `judging` decides which are wrong.
2. `walk` evaluates the port in order, and pins each node that has a match. When a segment reaches
   none, `recovery` finds the first of its `suspects` whose replacement brings matches back. That is
   a finding, and the walk goes on from the right value.
3. `causes` changes the segment in likely ways, and names a change that makes it agree.
   `difference` shows the two computations side by side, whatever the mistake.
4. `casts` and `stops` find the mistakes that no widened forward value shows.
5. `faults` joins the findings of one mistake, and `lines` says which lines can hold it.

`comparing` does this for the forward and then the backward pass, and makes the report.
"""
