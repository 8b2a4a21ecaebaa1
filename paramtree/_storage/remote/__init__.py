"""Reads files on servers by range, through fsspec."""
