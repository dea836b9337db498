"""Keeps a script from changing the user's files, or notes which ones it changes.

The work is done by the library in `native/sandbox`, which stands between a process and the C
library. So it sees Python, TensorFlow, HDF5 and child processes alike, and needs no privileges.
"""
