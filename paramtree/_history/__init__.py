"""Watches a training run: `history` over its checkpoints, and `norms` inside its step."""
