"""Runs a PyTorch module and follows its calls. Imported only for a user who passes one."""
