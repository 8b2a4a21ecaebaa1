"""Reads what `torch.distributed.checkpoint` writes, without importing PyTorch.

Each process writes `.distcp` files, which are `torch.save` archives end to end: one for each chunk
of a tensor, and one for each other value. The pickle `.metadata`, written last, locates them.
"""
