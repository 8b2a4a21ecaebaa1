"""Runs a port and its reference."""
