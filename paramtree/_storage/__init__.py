"""Reads and writes bytes on disks, on servers and in zip archives. It knows no file format.

A `Location` is a path to read, and opening it gives a `Blob`: bytes that can be read by range. A
`Destination` is a path to write. `paths.py` makes both from what a user typed.
"""
