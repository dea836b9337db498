"""Measures a script against itself on more devices, and against its rivals."""
