"""Replicate mode: every rank runs the script, on its own shard of the data."""
