"""The adapter API, which a script imports as `din_parallel`."""
