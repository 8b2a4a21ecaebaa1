"""The formats that are one file."""
