"""PyTorch's formats, read without importing PyTorch."""
