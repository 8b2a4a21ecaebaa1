"""Finds the cause of a fault, by making a likely change and seeing the values agree."""
