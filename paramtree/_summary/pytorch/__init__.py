"""Counts the forward pass of a PyTorch module. Imported only for a user who passes one."""
