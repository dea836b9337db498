"""Finds the names that a script takes from libraries, by reading its source and not running it."""
