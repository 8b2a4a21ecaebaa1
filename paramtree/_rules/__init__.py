"""The rules that users write, and the alignment of two checkpoints under them."""
