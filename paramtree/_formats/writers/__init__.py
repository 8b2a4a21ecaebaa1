"""Writers. Each has `check`, which refuses what its format cannot hold, and `write`."""
