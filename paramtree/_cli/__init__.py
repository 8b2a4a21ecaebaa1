"""The `paramtree` command."""
