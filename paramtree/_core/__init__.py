"""What every layer shares: names, patterns, dtypes, leaves, checkpoints and errors."""
