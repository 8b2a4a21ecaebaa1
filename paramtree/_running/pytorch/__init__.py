"""Keeps the run of a PyTorch reference. Imported only for a user who passes one."""
