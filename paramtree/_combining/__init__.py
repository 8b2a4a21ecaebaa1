"""Makes one lazy checkpoint of several: `overlay` and `average`."""
