"""Reads and writes checkpoints, with one module or package for each format.

Start at `open_path.py` for reading, and at `write.py` for writing. `detection.py` decides what a
path is.
"""
