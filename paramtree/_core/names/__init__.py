"""The names of leaves: splitting, selecting and folding them."""
