"""Starting the ranks, and running a script on the first as `python` would."""
