"""Pytrees in memory, seen through the names of their leaves."""
