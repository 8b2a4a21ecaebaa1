"""Tries `verify` and `suggest_rules` on ports that others wrote, with mistakes planted in them."""
