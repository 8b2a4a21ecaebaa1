"""`save` and `convert`. They choose the leaves to write, and `_formats/write.py` writes them."""

from paramtree._convert.conversion import convert, save

__all__ = ["convert", "save"]
