"""From two checkpoints and some rules to the fate of every leaf, without reading values."""
