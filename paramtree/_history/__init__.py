"""Follows the weights through the steps of a run: `history`."""
