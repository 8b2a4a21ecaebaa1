"""What users call: each operation takes any source and returns a report or a tree."""
