"""Split mode: rank 0 runs the script, and every rank computes some rows of each batch."""
